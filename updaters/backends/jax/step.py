"""A whole step under `jit`: measure the gradients, ask the verdict, and step each parameter."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from updaters.backends.jax import narrow
from updaters.backends.jax.device import TRACED
from updaters.backends.jax.parameter import Now, Parameter, Waiting, stepped
from updaters.step.judge import judge, scopes_of
from updaters.step.plan import AnyArray, Plan, Recipe


class Measured(NamedTuple):
    """The gradients' norms and scales, and whether the step goes ahead."""

    squares: AnyArray
    """Each raw gradient's sum of squares."""
    norms: list[AnyArray]
    """For each target, the norm of the scaled gradients that are clipped together with its own."""
    scales: list[AnyArray]
    verdict: AnyArray
    norm: AnyArray


class Given(NamedTuple):
    """What a step is given beside its parameters. The lists are by target."""

    iteration: AnyArray
    is_first: AnyArray
    scheduled: Sequence[Sequence[AnyArray]]
    seeds: Sequence[Any]
    """The upper half of `rounding.seed_of`."""


def measured(
    plan: Plan, gradients: Sequence[AnyArray], divided: AnyArray, undivided: AnyArray
) -> Measured:
    """Measure and judge the gradients. XLA drops whatever is not used."""
    divides = [target.settings.divide_by_batch for target in plan.targets]
    squares = jnp.stack([*map(_squared_norm, gradients)])
    scaled = squares * jnp.where(np.array(divides), divided, undivided) ** 2
    scopes = scopes_of(plan.targets)

    def by_scope(scaled: AnyArray) -> AnyArray:
        return jnp.stack([jnp.sum(scaled[np.equal(scopes, x)]) for x in range(max(scopes) + 1)])

    largest = min(plan.largest(), float(jnp.finfo(scaled.dtype).max)) if plan.checks else None
    found = judge(jnp, scaled, by_scope, jnp.maximum(divided, undivided), largest)
    norms = {x: found.norm if len(set(scopes)) == 1 else found.norms[x] for x in set(scopes)}
    verdict = (jnp.minimum(divided, undivided) > 0) & (found.goes_ahead if plan.checks else True)
    scales = [divided if x else undivided for x in divides]
    return Measured(squares, [norms[scope] for scope in scopes], scales, verdict, found.norm)


@jax.jit  # so that it is traced once for each shape
def _squared_norm(gradient: AnyArray) -> AnyArray:
    return jnp.sum(jnp.square(TRACED.in_float64(gradient)))


def step(
    plan: Plan, parameters: Sequence[Parameter], measures: Measured, given: Given
) -> list[Parameter]:
    recipes = [plan.recipe(target, target.settings) for target in plan.targets]
    keys, parameters = _rounding_keys(recipes, parameters, given.seeds), list(parameters)
    functions: dict[object, Any] = {}
    shared: dict[str, list[AnyArray]] = {}

    def attempt(index: int) -> Any:
        """Parameters that are alike share a function, which is then traced once."""
        target, recipe = plan.targets[index], recipes[index]
        key = target.cohort, target.geometry, recipe.dtypes
        if key not in functions:
            functions[key] = jax.jit(partial(stepped, recipe, target.geometry.shape))
        now = Now(
            measures.verdict, given.iteration, given.is_first, given.scheduled[index],
            measures.scales[index], measures.norms[index], keys[index],
        )  # fmt: skip
        return functions[key](parameters[index], now, shared.get(recipe.settings.updater.type, []))

    results = {index: attempt(index) for index in range(len(parameters))}
    while any(isinstance(result, Waiting) for result in results.values()):
        waiting = defaultdict(list)
        for index, result in results.items():
            if isinstance(result, Waiting):
                waiting[recipes[index].settings.updater.type].append(index)
        for kind, indices in waiting.items():
            if kind in shared:
                shared[kind].append(jnp.sum(jnp.stack([results[index].part for index in indices])))
            else:  # only now is it known to share its scalars, so it starts again with those
                shared[kind] = []
                _hand_to_newcomers(parameters, indices)
            results |= {index: attempt(index) for index in indices}
    return [*results.values()]


def _hand_to_newcomers(parameters: list[Parameter], indices: Sequence[int]) -> None:
    """Give all these parameters the scalars of the clock that has stepped most."""
    counts = jnp.stack([count for index in indices for count in parameters[index].counts])
    rows = [row for index in indices for row in parameters[index].scalars]
    common = [jnp.stack(column)[jnp.argmax(counts)] for column in zip(*rows, strict=True)]
    for index in indices:
        parameters[index] = parameters[index]._replace(
            scalars=[common] * len(parameters[index].counts)
        )


def _rounding_keys(
    recipes: Sequence[Recipe], parameters: Sequence[Parameter], seeds: Sequence[Any]
) -> list[list[dict[int, AnyArray]]]:
    """The keys of the rounding noise, worked out in one vector, as scalars would be slow to compile."""
    keys: list[list[dict[int, AnyArray]]] = [[{} for _ in x.counts] for x in parameters]
    wanted = [
        (keys[index][clock], stream, seeds[index], recipe.noise_offset(stream), count)
        for index, recipe in enumerate(recipes)
        for clock, count in enumerate(parameters[index].counts)
        for stream, kind in enumerate(recipe.roundings)
        if kind is not None
    ]
    if wanted:
        places, streams, own_seeds, offsets, counts = zip(*wanted, strict=True)
        vector = narrow.keys_of(own_seeds, offsets, jnp.stack(counts) + 1)
        for place, stream, key in zip(places, streams, jnp.unstack(vector), strict=True):
            place[stream] = key
    return keys
