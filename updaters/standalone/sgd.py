"""Plain SGD in place on lists of the caller's arrays, as Sonnet's `SGD.apply` does it."""

from collections.abc import Sequence

from updaters.arrays import (
    Array,
    Footprint,
    Geometry,
    check_disjoint,
    check_writable,
    flat_view,
    is_float,
)
from updaters.config.problems import located
from updaters.config.schedule import to_setting
from updaters.config.settings import Settings
from updaters.errors import ConfigError, GradientError, LayoutError
from updaters.rules.sgd import Sgd
from updaters.standalone.stepper import StandaloneStepper
from updaters.step.gradients import checked
from updaters.step.plan import Counters, Plan, Target
from updaters.step.sparse import SparseRows


def apply_sgd(
    updates: Sequence[Array | SparseRows | None], parameters: Sequence[Array], learning_rate: float
) -> None:
    """`parameters[i] -= learning_rate * updates[i]`, with everything checked before anything moves.

    >>> import numpy as np
    >>> weights, table = np.ones(2), np.zeros((3, 1))
    >>> apply_sgd([np.array([1.0, 2.0]), SparseRows([2], [[4.0]])], [weights, table], 0.5)
    >>> weights.tolist(), table.ravel().tolist()
    ([0.5, 0.0], [0.0, 0.0, -2.0])
    """
    updates, parameters = list(updates), list(parameters)
    if len(updates) != len(parameters):
        raise GradientError(
            f"expected one update per parameter, got {len(updates)} updates and {len(parameters)} "
            "parameters. Use None for a parameter without one."
        )
    if len(parameters) == 0:
        raise GradientError("expected at least one parameter, got none.")
    if all(update is None for update in updates):
        raise GradientError("every update is None. Check that the loss depends on the parameters.")
    with located("learning_rate"):
        rate = to_setting(learning_rate)
        if not isinstance(rate, float):
            raise ConfigError("expected this call's rate, got a schedule. Pass its value_at().")

    settings, targets, flats = Settings(Sgd(learning_rate=rate)), [], {}
    for index, parameter in enumerate(parameters):
        name = f"parameters[{index}]"
        geometry, dtype = Geometry.of(check_writable(parameter, name)), parameter.dtype
        if not is_float(dtype):
            raise LayoutError(f"{name}: expected an array of floats, got {dtype}.")
        flats[name] = flat_view(parameter, name, geometry)
        target = Target(name, geometry, settings, dtype, dtype, range(geometry.size))
        targets.append(target._replace(weights=flats[name]))
    check_disjoint(flats)
    plan = Plan(targets, Counters.unread())
    gradients = checked(plan, enumerate(updates), Footprint(flats.values()))
    StandaloneStepper(plan).step(gradients)
