"""Finds what a run consists of in the states of optax's own transformations and wrappers."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import jax

from updaters.errors import ConfigError, listed
from updaters.interop.optax.configs import RULES
from updaters.interop.optax.state import UpdatersState


class Role(Enum):
    """What a field of an optax state means to a run."""

    OWN = auto()
    """The state of `transformation`."""
    STEPS = auto()
    """The count that bias correction reads."""
    ITERATION = auto()
    CALLS = auto()
    MEAN_GRADIENT = auto()
    SKIPPED = auto()
    HYPERPARAMETERS = auto()
    INNER = auto()


_INJECTED = {
    "count": Role.ITERATION,
    "hyperparams": Role.HYPERPARAMETERS,
    "inner_state": Role.INNER,
}
# For each field of each state, its role or else our slot.
_FIELDS: dict[str, dict[str, Any]] = {
    "ScaleByAdamState": {"count": Role.STEPS, "mu": "m", "nu": "v"},
    "ScaleByLionState": {"count": Role.STEPS, "mu": "m"},
    "ScaleByRssState": {"sum_of_squares": "squares"},
    "ScaleByRmsState": {"nu": "v"},
    "ScaleByRStdDevState": {"mu": "m", "nu": "v"},
    "TraceState": {"trace": "velocity"},
    "ScaleByScheduleState": {"count": Role.ITERATION},
    "WrappedScheduleState": {"count": Role.ITERATION},
    "MultiStepsState": {
        "mini_step": Role.CALLS, "gradient_step": Role.ITERATION, "acc_grads": Role.MEAN_GRADIENT,
        "inner_opt_state": Role.INNER,
    },
    "ApplyIfFiniteState": {"total_notfinite": Role.SKIPPED, "inner_state": Role.INNER},
    "InjectHyperparamsState": _INJECTED,
    "InjectStatefulHyperparamsState": _INJECTED | {"hyperparams_states": Role.INNER},
    "PartitionState": {"inner_states": Role.INNER},
    "MultiTransformState": {"inner_states": Role.INNER},
    "MaskedState": {"inner_state": Role.INNER},
}  # fmt: skip


class Part(NamedTuple):
    """One field of an optax state, with its meaning."""

    role: Role | str
    """A string is the name of one of our slots."""
    value: Any
    holder: Any
    """The state that it is a field of."""
    is_masked: bool
    """Whether the holder serves only some of the parameters."""


def replaced(state: Any, change: Callable[[Part], Any], is_masked: bool = False) -> Any:
    """A copy of an optax state, with each of its parts passed through a function."""
    kind = type(state).__name__
    if is_own(state):
        return change(Part(Role.OWN, state, None, is_masked))
    if kind in _FIELDS:
        is_masked |= kind == "MaskedState"
        changes = {
            field: replaced(getattr(state, field), change, is_masked)
            if role is Role.INNER
            else change(Part(role, getattr(state, field), state, is_masked))
            for field, role in _FIELDS[kind].items()
        }
        return state._replace(**changes)
    if type(state) in (tuple, list):
        return type(state)(replaced(part, change, is_masked) for part in state)
    if type(state) is dict:
        return {label: replaced(part, change, is_masked) for label, part in state.items()}
    if jax.tree.leaves(state):
        raise ConfigError(
            f"cannot carry over optax's {kind}. Expected the state of one of {listed(RULES)}, or of "
            "transformation. They may be in a chain, MultiSteps, inject_hyperparams, multi_transform "
            "or apply_if_finite."
        )
    return state


def parts_of(state: Any) -> list[Part]:
    found: list[Part] = []
    replaced(state, found.append)
    return found


def is_own(node: Any) -> bool:
    return isinstance(node, UpdatersState)


def own_state(state: Any) -> UpdatersState | None:
    """The state of `transformation`, wherever it is in a chain, or None."""
    found: list[UpdatersState] = [*filter(is_own, jax.tree.leaves(state, is_leaf=is_own))]
    if len(found) > 1:
        raise ConfigError("the state is that of several configs. Make them one, with groups.")
    return found[0] if found else None
