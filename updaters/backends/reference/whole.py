"""Calls the rules that take arrays in place of operands: a matrix rule, or a user's `TensorRule`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from updaters.backends.reference.computed import AwaitsOwners, Computed
from updaters.config.kit import Kit, Shard, Work
from updaters.config.matrix import update_batch
from updaters.config.updater import Clock, RuleState, UpdaterConfig, gets_arrays


class KitAmongRanks(Kit):
    """A kit that has each whole matrix's owner do its work. `answers` are their results, once known."""

    def __init__(self, xp: Any, shard: Shard | None, answers: list[Sequence[Any]] | None) -> None:
        super().__init__(xp)
        self.shard, self._answers = shard, answers

    def by_owners(self, work: Sequence[Work]) -> list[Sequence[Any]]:
        if work and self._answers is None:
            raise AwaitsOwners(work)
        return self._answers or []


def on_batch(rule: UpdaterConfig, w: Computed, g: Computed, state: RuleState, clock: Clock) -> Any:
    def update(plain: UpdaterConfig, *arguments: Any) -> Any:
        return update_batch(plain, w.frame.kit or Kit(w.device.namespace), *arguments)

    return on_device(update, rule, w, g, state, clock)


def on_device(update: Callable[..., Any], *arguments: Any) -> Any:
    """Call `update` with the device's own arrays."""
    return _call(update, lambda x: x.on_device(), lambda x, like: x, *arguments)


def on_host(rule: UpdaterConfig, w: Computed, g: Computed, state: RuleState, clock: Clock) -> Any:
    """Call a user's `TensorRule` with numpy arrays, whatever the device."""

    def array(x: Computed) -> Any:
        values = np.asarray(x.device.to_host(x.on_device())).view()
        values.flags.writeable = x is not w  # a rule returns its update
        return values

    def back(x: Any, like: Computed) -> Any:
        values = np.asarray(x, np.result_type(x, w.frame.work_dtype))
        return w.device.from_host(np.broadcast_to(values, like.value.shape))

    return _call(type(rule).update, array, back, rule, w, g, state, clock)


def _call(
    update: Callable[..., Any],
    array: Callable[[Computed], Any],
    back: Callable[[Any, Computed], Any],
    rule: UpdaterConfig,
    w: Computed,
    g: Computed,
    state: RuleState,
    clock: Clock,
) -> Computed | None:
    is_traced = w.frame.is_traced

    def plain(x: Computed) -> Any:
        return array(x) if x.varies or is_traced else float(x.value)

    def operand(x: Any, like: Computed) -> Computed:
        if like.varies:
            return Computed(back(x, like), w.frame, True, like.axes, like.is_rows)
        return w.number(x if is_traced else float(x))

    fields = {name: plain(x) for name, x in rule if isinstance(x, Computed)}
    own = RuleState(given := {name: plain(x) for name, x in vars(state).items()})
    now = Clock(*(x.value if is_traced else int(x.value) for x in clock))
    result = update(rule.model_copy(update=fields), plain(w), plain(g), own, now)
    for name, x in vars(own).items():
        if x is not given[name] or gets_arrays(rule):  # which may have changed it in place
            setattr(state, name, operand(x, getattr(state, name)))
    return None if result is None else operand(result, w)
