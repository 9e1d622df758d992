"""A config as an optax transformation."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from updaters.backends.jax.device import raised_unless
from updaters.config.fields import to_number, to_whole_number
from updaters.config.length import check_filled
from updaters.config.schedule import by_epoch
from updaters.config.traced import substituted, traced_in
from updaters.config.training import TrainingConfig
from updaters.config.updater import FROM_WEIGHTS
from updaters.errors import ConfigError, GradientError, LayoutError, brief, listed, suggest
from updaters.interop.optax import state as states
from updaters.interop.optax.meshes import is_traced, left_to_xla
from updaters.interop.optax.model import Model
from updaters.interop.optax.state import UpdatersState, counter, number
from updaters.interop.optax.timing import observed
from updaters.interop.optax.trees import by_name, changed
from updaters.interop.optax.updating import Update, Verdict, error_of
from updaters.interop.optax.values import (
    for_init,
    numbers_of,
    with_numbers,
    with_values,
    without_numbers,
)
from updaters.state.layout import ConfigLike
from updaters.state.patterns import check_patterns
from updaters.state.roles import checked_roles
from updaters.step.trace import reads_weights
from updaters.training.gradients import positive
from updaters.training.plateau import monitored


class _Extra(NamedTuple):
    """The further arguments of `update`, as arrays."""

    epoch: Any
    metric: Any
    examples: Any
    unscale: Any
    flush: Any


def transformation(config: ConfigLike, *, roles: Mapping[str, Any] | None = None) -> Any:
    """An optax transformation that steps as `Optimizer` does, and works under `jit`.

    Its `update` takes `epoch`, the plateau's `metric`, `batch_size`, `grad_scale` and `flush`, and
    `values`: numbers by their path in the config, which may be traced.
    Under `jit`, `on_nonfinite="raise"` raises from a callback, inside an error of JAX's own.
    `roles` says by name or pattern what a parameter is, where its name does not.
    """
    check_filled(parsed := TrainingConfig.parse(config))
    stated = tuple(checked_roles({} if roles is None else roles).items())
    static, by_epochs = without_numbers(parsed), by_epoch(substituted(parsed, lambda _: 0.5))
    # inject_hyperparams makes a transformation for each step, and those must share their code.
    compiled = jax.jit(_updated if traced_in(parsed) else partial(_updated), static_argnums=(0, 1))
    outlines: list[UpdatersState] = []

    def init(params: Any) -> UpdatersState:
        if not (leaves := by_name(params)):
            # optax.tree.map_params finds the trees in a state by passing one that has no leaves.
            outline = outlines[-1] if outlines else states.guessed_outline(static, stated)
            is_guessed = not outlines and parsed.master_weights
            found = states.remapped(outline, lambda *_: params)
            return found._replace(master=0) if is_guessed else found
        leaves = {name: jnp.asarray(x) if hasattr(x, "dtype") else x for name, x in leaves.items()}
        model = Model(for_init(parsed), leaves, roles=stated)
        check_patterns(model.layout)
        state = states.fresh(model, leaves, static)
        outlines[:] = [states.outline(state)]
        return states.as_tree(state, params)

    def update(
        updates: Any, state: UpdatersState, params: Any = None, **extra: Any
    ) -> tuple[Any, UpdatersState]:
        if not isinstance(state, UpdatersState):
            raise LayoutError(
                f"expected the state that this transformation's init gave, got {brief(state)}. "
                "A state of optax's own comes over through from_optax and then to_optax."
            )
        states.check_config(state, static)
        if by_epochs and extra.get("epoch") is None:
            raise ConfigError(
                f"the config's {by_epochs[0].type} goes by the epoch, and would stay where it is. Pass "
                "epoch= to each update. flax's TrainState cannot, so give that a schedule by iteration."
            )
        if not (given := by_name(updates)):
            return updates, state
        gradients, weights = _paired(given, params)
        now = with_values(parsed, extra.pop("values", None))
        arguments = numbers_of(now), gradients, weights, states.named(state), _extra(parsed, extra)
        is_eager = not any(map(is_traced, jax.tree.leaves(arguments)))
        changes, new, verdict = compiled(without_numbers(now), is_eager, *arguments)
        if is_eager and not (verdict.usable and (verdict.passed or parsed.on_nonfinite != "raise")):
            model = _model(now, state, gradients, weights)
            raise error_of(model, verdict, int(new.iteration), int(new.epoch))

        def change_of(name: str, gradient: Any) -> Any:
            return changes[name] if name in changes else _nothing((weights or given)[name])

        return changed(updates, change_of), states.nested(new, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _nothing(like: Any) -> Any:
    return like if getattr(like, "dtype", None) == jax.dtypes.float0 else jnp.zeros_like(like)


def _paired(given: dict[str, Any], params: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The gradients that hold numbers, and the arrays among the parameters."""
    gradients = {k: x for k, x in given.items() if getattr(x, "dtype", None) != jax.dtypes.float0}
    if params is None:
        return gradients, None
    weights = {k: x for k, x in by_name(params).items() if k in given or hasattr(x, "dtype")}
    for name, gradient in given.items():
        if name not in weights:
            raise GradientError(
                f"got a gradient for {name!r}, which is no parameter. {suggest(name, weights)}"
            )
        if (shape := jnp.shape(weights[name])) != jnp.shape(gradient):
            raise GradientError(
                f"the gradient of {name!r}: expected the shape {shape}, got {jnp.shape(gradient)}."
            )
    return gradients, weights


def _extra(config: TrainingConfig, given: dict[str, Any]) -> _Extra:
    """The further arguments that `update` knows. Others are ignored, as a chain gives them to every part."""

    def scale(name: str) -> Any:
        value = given.get(name)
        return number(1 if value is None else value if is_traced(value) else positive(value, name))

    epoch, metric = given.get("epoch"), None
    if epoch is not None:
        epoch = counter(epoch if is_traced(epoch) else to_whole_number(epoch, "epoch", least=0))
    if config.plateau is not None:
        names = ("metric", config.plateau.monitor, "value")  # the last is optax's
        metric = next((given[x] for x in names if given.get(x) is not None), None)
        if metric is not None:
            metric = number(monitored(config.plateau, metric, _one_number))
        elif given.keys().isdisjoint(names) and (
            unknown := given.keys() - {"epoch", "batch_size", "grad_scale", "flush"}
        ):
            raise ConfigError(
                f"update got {listed(sorted(unknown))}, but nothing for the plateau. Pass its metric "
                "as metric=, or metric=None in calls that have none."
            )
    flush = jnp.asarray(False if given.get("flush") is None else given["flush"], bool)
    return _Extra(epoch, metric, scale("batch_size"), 1 / scale("grad_scale"), flush)


def _one_number(value: Any) -> Any:
    return value if is_traced(value) and not value.ndim else to_number(value)


def _model(config: TrainingConfig, state: UpdatersState, gradients: Any, weights: Any) -> Model:
    """The model for one update, with its names sorted, as `jit` sorts a dict's keys."""
    return states.model_of(state, config, dict(sorted((weights or gradients).items())), gradients)


def _updated(
    config: TrainingConfig,
    is_eager: bool,
    numbers: list[Any],
    gradients: dict[str, Any],
    weights: dict[str, Any] | None,
    state: UpdatersState,
    extra: _Extra,
) -> tuple[dict[str, Any], UpdatersState, Verdict]:
    """The part of `update` that is compiled: the updates by name, the new state and the verdict."""
    model = _model(config := with_numbers(config, numbers), state, gradients, weights)
    states.check_fits(model, state)
    if weights is None and _needs_weights(model):
        raise ConfigError("this config reads the weights. Call update(gradients, state, params).")
    if extra.epoch is not None:
        state = state._replace(epoch=extra.epoch)
    if not model.trained:
        return {}, state, Verdict(True, 0, True)

    def work(gradients: Any, weights: Any, state: UpdatersState, extra: _Extra) -> Any:
        if extra.metric is not None:
            state = observed(config, state, extra.metric)
        changes, new, verdict = Update(model, weights, admits)(
            gradients, state, extra.examples, extra.unscale, extra.flush
        )
        refused = ~(verdict.passed & verdict.usable)
        return changes, new._replace(skipped_steps=new.skipped_steps + refused), verdict

    def admits(verdict: Verdict) -> Any:
        fine = verdict.passed & verdict.usable
        if config.on_nonfinite == "raise" and not is_eager:
            return raised_unless(fine, error, state.iteration, state.epoch, *verdict)
        return fine

    def error(iteration: Any, epoch: Any, *verdict: Any) -> Exception:
        return error_of(model, Verdict(*verdict), int(iteration), int(epoch))

    trained = {x.name: (weights or gradients)[x.name] for x in model.trained}
    result: tuple[dict[str, Any], UpdatersState, Verdict] = left_to_xla(
        work, gradients, weights, state, extra, like=(trained, state, None)
    )
    return result


def _needs_weights(model: Model) -> bool:
    return (
        model.config.ema is not None
        or any(parameter.dtype.itemsize == 2 for parameter in model.trained)
        or any(
            slot.initial is FROM_WEIGHTS for x in model.trained for slot in x.slot_specs.values()
        )
        or reads_weights(model.plan(writes_update=True))
    )
