"""`updaters plot` of directories: norms, rates and metrics over time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from updaters.cli import figures
from updaters.cli.history import best_of, top_rate
from updaters.errors import CheckpointError, warn
from updaters.state.parameter import layer_of

# For each curve, its value by iteration.
_Curves: TypeAlias = dict[str, dict[int, float]]
_MOST_NAMED, _MOST_PANELS = 6, 12


def plot(found: dict[str, Any], output: str, log: bool) -> None:
    checkpoints = _readable(found)
    norms, grown = _norms(checkpoints), found["grown"]
    named = _named_layers(norms.get("params", {}), [layer_of(x["parameter"]) for x in grown])
    metrics = dict([*_curves(checkpoints, lambda x: x["metrics"]).items()][:_MOST_PANELS])
    count = len(norms) + 1 + len(metrics)
    with figures.drawing(output, 10, 0.5 + 2 * count) as figure:
        panels = iter(figure.subplots(count, sharex=True, squeeze=False).flat)
        for array, layers in norms.items():
            title = "weight norm by layer" if array == "params" else f"norm of {array} by layer"
            _draw(next(panels), title, layers, named, log=True)
        rates = _distinct(_curves(checkpoints, lambda x: x["rates"]))
        _draw(next(panels), "learning rate", rates, [*rates][:_MOST_NAMED], log)
        for name, values in metrics.items():
            _draw(axes := next(panels), name, {"": values}, [""], log)
            _mark_best(axes, found, name)
        figure.axes[-1].set_xlabel("iteration")
        for first in grown[:1]:
            for axes in figure.axes:
                axes.axvline(first["iteration"], color="red", linestyle=":")
            title = f"{first['parameter']} stands out at iteration {first['iteration']}"
            figures.write(figure.suptitle("", color="red"), title)


def plot_several(runs: list[dict[str, Any]], output: str, log: bool) -> None:
    """One curve for each run, in each panel."""
    panels: dict[tuple[bool, str], _Curves] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        for x in _readable(run):
            norm = math.hypot(*(layer["norms"].get("params", 0) for layer in x["layers"]))
            values = {(True, name): value for name, value in x["metrics"].items()}
            values |= {(False, "weight norm"): norm, (False, "top learning rate"): top_rate(x) or 0}
            for key, value in values.items():
                panels[key][run["run"]][x["iteration"]] = value
    shown = sorted(panels, key=lambda x: not x[0])[-_MOST_PANELS:]
    with figures.drawing(output, 10, 0.5 + 2 * len(shown)) as figure:
        for axes, (is_metric, name) in zip(
            figure.subplots(len(shown), sharex=True), shown, strict=True
        ):
            _draw(axes, name, panels[is_metric, name], [x["run"] for x in runs], log)
            for run in runs if is_metric else ():
                _mark_best(axes, run, name)
        figure.axes[-1].set_xlabel("iteration")


def _readable(found: dict[str, Any]) -> list[dict[str, Any]]:
    for file in found["unreadable"]:
        warn(file["error"])
    if not found["checkpoints"]:
        raise CheckpointError(
            f"{found['run']} has no checkpoint that can be read, and so nothing to plot."
        )
    return [*found["checkpoints"]]


def _mark_best(axes: Any, found: dict[str, Any], metric: str) -> None:
    if (best := best_of(found)) and found["best"]["metric"] == metric:
        axes.plot(
            best["iteration"],
            best["metrics"][metric],
            "k*",
            markersize=12,
            fillstyle="none",
            gid="best",
        )


def _curves(
    checkpoints: Iterable[dict[str, Any]],
    values_in: Callable[[dict[str, Any]], Mapping[str, float]],
) -> _Curves:
    curves: _Curves = defaultdict(dict)
    for checkpoint in checkpoints:
        for name, value in values_in(checkpoint).items():
            curves[name][checkpoint["iteration"]] = value
    return curves


def _norms(checkpoints: Iterable[dict[str, Any]]) -> dict[str, _Curves]:
    """The norms of the weights and of each slot over time, by layer."""
    norms: dict[str, _Curves] = defaultdict(lambda: defaultdict(dict))
    for checkpoint in checkpoints:
        for layer in checkpoint["layers"]:
            for array, norm in layer["norms"].items():
                if array not in ("master", "accumulator"):
                    norms[array][layer["name"]][checkpoint["iteration"]] = norm
    return dict([*norms.items()][:_MOST_PANELS])


def _named_layers(weights: _Curves, grown: list[str]) -> list[str]:
    """The layers to label: those that stand out, and then those that grew most."""

    def growth(layer: str) -> float:
        norms = [x for x in weights[layer].values() if 0 < x < math.inf]
        return max(norms) / norms[0] if norms else 0

    moving = [name for name in weights if len({*weights[name].values()}) > 1] or weights
    return [*dict.fromkeys([*grown, *sorted(moving, key=growth, reverse=True)])][:_MOST_NAMED]


def _distinct(rates: _Curves) -> _Curves:
    examples = {repr(values): name for name, values in reversed(rates.items())}
    return {
        f"like {name}": values
        for name, values in rates.items()
        if examples[repr(values)] == name and not all(map(math.isnan, values.values()))
    }


def _draw(axes: Any, title: str, curves: _Curves, named: list[str], log: bool) -> None:
    """Draw one panel. A cross at the top marks a value that is not finite."""
    labelled: list[tuple[Any, str]] = []
    for name in [*(x for x in curves if x not in named), *(x for x in named[::-1] if x in curves)]:
        values, color = curves[name], f"C{named.index(name)}" if name in named else "0.8"
        (curve,) = axes.plot([*values], [*values.values()], ".-", color=color)
        if lost := [i for i, value in values.items() if not math.isfinite(value)]:
            top = axes.get_xaxis_transform()
            axes.plot(lost, [0.95] * len(lost), "x", color=color, transform=top)
        if name and name in named:
            labelled.insert(0, (curve, name))
    if log and any(0 < x < math.inf for values in curves.values() for x in values.values()):
        axes.set_yscale("log", nonpositive="mask")
    figures.write(axes.set_title("", loc="left"), title)
    figures.legend(axes, labelled, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
