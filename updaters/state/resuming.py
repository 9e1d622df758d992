"""What the flat state does not hold, as a caller says it: scalars and step counts."""

from collections.abc import Iterable
from typing import Any

from updaters.config.fields import to_number, to_whole_number
from updaters.config.problems import located
from updaters.errors import LayoutError, brief, listed, suggest
from updaters.state.catalog import Catalog, Parameter
from updaters.state.nesting import dotted, is_branch


def scalars_by_name(
    entries: Iterable[Parameter], given: Any, within_layer: bool, required: bool
) -> dict[str, dict[str, float]]:
    """Each parameter's scalars, from a nesting of parameters or of layers' `updater.scalars`."""
    leaves, found, missing = {} if given is None else dotted(given), {}, []
    for entry in entries:
        found[entry.name] = {} if entry.frozen else dict(entry.updater.scalars())
        prefixes = [f"{entry.name}.", f"{entry.layer}.{entry.short_name}."]
        if within_layer:
            prefixes += [f"{entry.short_name}.", *[""] * (entry.name == entry.layer)]
        for scalar in found[entry.name]:
            key = next((x + scalar for x in prefixes if x + scalar in leaves), None)
            if key is not None:
                with located(f"scalars[{key!r}]"):
                    found[entry.name][scalar] = to_number(leaves.pop(key))
            elif required or given is not None:
                missing.append(f"{entry.name}.{scalar}")
    if missing:
        raise LayoutError(
            f"resuming needs {listed(missing)}, which are kept outside the flat state. Pass the "
            "earlier updater's .scalars as scalars=, or for a model {layer: updater.scalars}."
        )
    if leaves:
        raise LayoutError(f"scalars: no rule here keeps {listed(map(str, leaves))}.")
    return found


def counts_by_name(catalog: Catalog, given: Any, default: int) -> dict[str, int]:
    """From one count for all, or from counts by parameter or by layer."""
    if not is_branch(given):
        count = default if given is None else to_whole_number(given, "step_counts", least=0)
        return dict.fromkeys(catalog, count)
    counts = dict.fromkeys(catalog, default)
    # A parameter's own count wins over its layer's.
    for name, count in sorted(dotted(given).items(), key=lambda item: item[0] in catalog):
        if name not in catalog and name not in catalog.layers:
            raise LayoutError(
                f"step_counts: there is no parameter or layer {brief(name)}. {suggest(name, catalog)}"
            )
        for entry in [catalog[name]] if name in catalog else catalog.layers[name]:
            counts[entry.name] = to_whole_number(count, f"step_counts[{name!r}]", least=0)
    return counts
