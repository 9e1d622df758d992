"""Checks what a caller says when resuming from plain buffers, which hold no counts or scalars."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from updaters.config.fields import to_number, to_whole_number
from updaters.config.problems import located
from updaters.config.updater import FROM_WEIGHTS, UpdaterConfig, is_ours
from updaters.errors import LayoutError, brief, listed, suggest
from updaters.state.inputs import dotted, is_branch
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.state.part import Part

_AT_ONCE = 2**20


def is_used(slots: Iterable[Part]) -> bool:
    """Whether any slot has left its initial value, so that something must have stepped it.

    Slots that start at the weights cannot tell, and nor can 8-bit ones that do not start at zero.
    """
    return any(
        (flat[at : at + _AT_ONCE] != np.array(slot.initial, flat.dtype)).any()
        for slot, _, flat, _ in slots
        if slot.initial is not FROM_WEIGHTS and not (slot.is_coded and slot.initial)
        for at in range(0, flat.size, _AT_ONCE)
    )


def check_possible(rule: UpdaterConfig, where: str, slots: Mapping[str, Part]) -> None:
    """Refuse a negative value in a slot that a built-in rule never makes negative."""
    for name, (slot, _, flat, _) in slots.items() if is_ours(rule) else ():
        if slot.never_negative and (lowest := np.fmin.reduce(flat, initial=0)) < 0:
            raise LayoutError(
                f"the slot {name!r} of {where} holds {float(lowest):.3g}, but {rule.type} never makes "
                "it negative. Most likely a rule was instantiated on a whole layer's slice, which lays "
                "out [m(W,b) | v(W,b)] where the layout means [m(W) | v(W) | m(b) | v(b)]: use "
                "layout.instantiate(layer, view). Or the buffer is from another config, or was never "
                "initialised."
            )


def scalars_by_name(
    parameters: Iterable[Parameter], given: Any, within_layer: bool, required: bool
) -> dict[str, dict[str, float]]:
    """Each parameter's scalars, from a nesting of parameters or of layers' `updater.scalars`."""
    leaves, found, missing = {} if given is None else dotted(given), {}, []
    for parameter in parameters:
        found[parameter.name] = {} if parameter.frozen else dict(parameter.updater.scalars())
        prefixes = [f"{parameter.name}.", f"{parameter.layer}.{parameter.short_name}."]
        if within_layer:
            prefixes += [f"{parameter.short_name}.", *[""] * (parameter.name == parameter.layer)]
        for scalar in found[parameter.name]:
            key = next((x + scalar for x in prefixes if x + scalar in leaves), None)
            if key is not None:
                with located(f"scalars[{key!r}]"):
                    found[parameter.name][scalar] = to_number(leaves.pop(key))
            elif required or given is not None:
                missing.append(f"{parameter.name}.{scalar}")
    if missing:
        raise LayoutError(
            f"resuming needs {listed(missing)}, which are kept outside the flat state. Pass the "
            "earlier updater's .scalars as scalars=, or for a model {layer: updater.scalars}."
        )
    if leaves:
        raise LayoutError(f"scalars: no rule here keeps {listed(map(str, leaves))}.")
    return found


def counts_by_name(layout: Layout, given: Any, default: int) -> dict[str, int]:
    """Each parameter's step count, from one count for all, or from counts by parameter or by layer."""
    if not is_branch(given):
        count = default if given is None else to_whole_number(given, "step_counts", least=0)
        return dict.fromkeys(layout, count)
    counts = dict.fromkeys(layout, default)
    # A parameter's own count wins over its layer's.
    for name, count in sorted(dotted(given).items(), key=lambda item: item[0] in layout):
        if not (named := layout.named(name)):
            raise LayoutError(
                f"step_counts: there is no parameter or layer {brief(name)}. {suggest(name, layout)}"
            )
        for parameter in named:
            counts[parameter.name] = to_whole_number(count, f"step_counts[{name!r}]", least=0)
    return counts
