"""Detects a standalone rule and a `Layout` that put different slots in the same memory.

On one layer's slice, a standalone rule means [m(W,b) | v(W,b)], and a layout means
[m(W) | v(W) | m(b) | v(b)]. Mixing the two would train wrongly without any sign.
"""

import gc
import weakref
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from updaters.arrays import Array, address, device_of, owners
from updaters.errors import LayoutError


class _Claim(NamedTuple):
    """A range of addresses that holds one slot."""

    start: int
    stop: int
    slot: str
    holder: "weakref.ref[object]"


# By the object that owns the memory: the claims of standalone rules and those of layouts, each in order.
# They outlive their holders, since the values stay as they were laid out.
_claims: dict[int, tuple[list[_Claim], list[_Claim]]] = {}


def claim(
    holder: object, slots: Iterable[tuple[str, Array]], *, is_layout: bool, initialize: bool
) -> None:
    """Record where these slots lie.

    Raises if a rule's slot overlaps a different slot of a layout, or the reverse, unless the earlier
    holder is gone and `initialize` overwrites its values.
    """
    wanted = [
        (claims, _Claim(address(flat), address(flat) + flat.nbytes, slot, weakref.ref(holder)))
        for slot, flat in slots
        if flat.size and not device_of(flat) and (claims := _claims_on(flat))
    ]
    rivals = []
    for claims, own in wanted:
        others = claims[not is_layout]
        rivals += [(x, own) for x in others[_overlap(others, own)] if x.slot != own.slot]
    if initialize and any(x.holder() for x, _ in rivals):
        gc.collect()  # an optimizer that was deleted may not have been freed yet
    for rival, own in rivals:
        if rival.holder() or not initialize:
            alone, laid_out = (rival, own) if is_layout else (own, rival)
            raise LayoutError(
                f"a rule's own instantiate has its slot {alone.slot!r} where a Layout has "
                f"{laid_out.slot!r}, in the same memory. On a layer's slice, the rule means "
                "[m(W,b) | v(W,b)], and the layout [m(W) | v(W) | m(b) | v(b)]. "
                "Use layout.instantiate(layer, view) or opt.updater(layer) for a layer."
            )
    for claims, own in wanted:
        if rivals:
            del claims[not is_layout][_overlap(claims[not is_layout], own)]
        claims[is_layout][_overlap(claims[is_layout], own)] = [own]


def _claims_on(flat: Array) -> tuple[list[_Claim], list[_Claim]] | None:
    for owner in reversed([*owners(flat)]):
        with suppress(TypeError):  # it takes no weak reference
            if id(owner) not in _claims:
                weakref.finalize(owner, _claims.pop, id(owner), None).atexit = False
                _claims[id(owner)] = [], []
            return _claims[id(owner)]
    return None


def _overlap(claims: list[_Claim], own: _Claim) -> slice:
    first = bisect_left(claims, own.start + 1, key=lambda x: x.stop)
    return slice(first, max(first, bisect_left(claims, own.stop, key=lambda x: x.start)))
