"""`updaters check --model`: what a config does to each parameter, and the memory that it needs."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.cli.files import kind_of, network_in, open_optimizer
from updaters.cli.output import say, size_text, table
from updaters.config.training import TrainingConfig
from updaters.file_kinds import Kind
from updaters.state.layout import Layout
from updaters.state.parameter import Spec
from updaters.state.patterns import check_patterns
from updaters.training.outline import outline_of
from updaters.training.run import run_of

_BLOCK_NUMBER = re.compile(r"(?<![^._])\d+(?=\.)")


def layout_of(config: TrainingConfig, model: str, layers: Sequence[str]) -> Layout:
    match kind_of(model):
        case Kind.ZIP:
            return run_of(open_optimizer(model, layers)).layout.changed(config)
        case Kind.SAFETENSORS:
            from updaters.interop import safetensors

            return safetensors.layout_of(model, config)
        case Kind.JSON | None if network := network_in(model, layers):
            return network.changed(config)
    with Source.open(locate(model)) as source:
        saved = source.run
        specs = [
            Spec(name, x.geometry, source.dtype_of(name), x.dormant, structure=x.structure)
            for name, x in saved.parameters.items()
        ]
        return Layout.of(config, specs, saved.tied, saved.aliases)


def report(config: TrainingConfig, model: str, layers: Sequence[str]) -> dict[str, Any]:
    check_patterns(layout := layout_of(config, model, layers))
    sizes = {name: kind.itemsize * n for name, (kind, n) in outline_of(layout).sizes.items()}
    grads = sum(x.dtype.itemsize * x.geometry.size for x in layout.values() if not x.unallocated)
    parameters: list[dict[str, Any]] = [
        {
            "name": name,
            "shape": parameter.shape,
            "role": parameter.role,
            "axes": parameter.axes._asdict(),
            "learning_rate_scale": parameter.settings.learning_rate_scale,
            "groups": parameter.settings.groups,
            "frozen": parameter.frozen,
            "trained": not parameter.idle,
            "updater": parameter.updater.to_dict(),
            "state_size": sum(slot.geometry.size for slot in parameter.slot_specs.values()),
            "state_bytes": (parameter.state.stop - parameter.state.start)
            * parameter.dtypes["state"].itemsize,
        }
        for name, parameter in layout.items()
    ]
    rules: dict[str, Counter[str]] = {}
    for own in parameters:
        totals = {
            "parameters": 1,
            "values": math.prod(own["shape"]),
            "state_bytes": own["state_bytes"],
        }
        rules.setdefault(_rule(own), Counter()).update(totals)
    return {
        "config": config.to_dict(),
        "bytes": sizes | {"grads": grads},
        "parameters": parameters,
        "rules": rules,
    }


def _rule(parameter: dict[str, Any]) -> str:
    return str(parameter["updater"]["type"]) if parameter["trained"] else "frozen"


def _folded(parameters: list[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
    """The table's rows. Parameters that differ only in their block's number share one."""
    rows: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for own in parameters:
        key = (
            _BLOCK_NUMBER.sub("*", own["name"]),
            own["shape"],
            own["role"],
            own["groups"],
            _rule(own),
        )
        rows.setdefault(key, []).append(own)
    for (name, shape, role, groups, rule), each in rows.items():
        yield (
            f"{name} x{len(each)}" if len(each) > 1 else each[0]["name"], shape, role,
            ",".join(map(str, groups)) or "-", rule, f"{sum(x['state_bytes'] for x in each):,}",
        )  # fmt: skip


def show(found: dict[str, Any]) -> None:
    table(
        ("parameter", "shape", "role", "groups", "updater", "state bytes"),
        _folded(found["parameters"]),
    )
    say()
    table(
        ("updater", "parameters", "values", "state bytes"),
        ((rule, *(f"{x:,}" for x in totals.values())) for rule, totals in found["rules"].items()),
    )
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in found["bytes"].items())
    say()
    say(f"memory: {size_text(sum(found['bytes'].values()))}", f"({parts})")
