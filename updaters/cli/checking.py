"""`updaters check --model`: what a config does to each parameter, and the memory that it needs."""

from collections.abc import Sequence
from typing import Any

from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.cli.files import WITHOUT_STATE, kind_of, open_optimizer
from updaters.cli.output import say, size_text, table
from updaters.config.training import TrainingConfig
from updaters.file_kinds import Kind
from updaters.state.layout import Layout
from updaters.state.parameter import Spec
from updaters.state.patterns import check_patterns
from updaters.training.manifest import outline_of
from updaters.training.run import run_of


def layout_of(config: TrainingConfig, model: str, layers: Sequence[str]) -> Layout:
    if kind_of(model) in (Kind.ZIP, Kind.SAFETENSORS):
        return run_of(open_optimizer(model, layers, WITHOUT_STATE)).layout.changed(config)
    with Source.open(locate(model)) as source:
        saved = source.run
        specs = [
            Spec(name, x.geometry, source.dtype_of(name), x.dormant)
            for name, x in saved.parameters.items()
        ]
        return Layout.of(config, specs, saved.tied, saved.aliases)


def report(config: TrainingConfig, model: str, layers: Sequence[str]) -> dict[str, Any]:
    check_patterns(layout := layout_of(config, model, layers))
    sizes = {name: kind.itemsize * n for name, (kind, n) in outline_of(layout).sizes.items()}
    grads = sum(x.dtype.itemsize * x.geometry.size for x in layout.values() if not x.unallocated)
    return {
        "config": config.to_dict(),
        "bytes": sizes | {"grads": grads},
        "parameters": [
            {
                "name": name,
                "shape": parameter.shape,
                "groups": parameter.settings.groups,
                "frozen": parameter.frozen,
                "trained": not parameter.idle,
                "updater": parameter.updater.to_dict(),
                "state_size": sum(slot.geometry.size for slot in parameter.slot_specs.values()),
                "state_bytes": (parameter.state.stop - parameter.state.start)
                * parameter.dtypes["state"].itemsize,
            }
            for name, parameter in layout.items()
        ],
    }


def show(found: dict[str, Any]) -> None:
    table(
        ("parameter", "shape", "groups", "updater", "state values", "bytes"),
        (
            (
                p["name"], p["shape"], ",".join(map(str, p["groups"])) or "-",
                "frozen" if not p["trained"] else p["updater"]["type"], f"{p['state_size']:,}",
                f"{p['state_bytes']:,}",
            )
            for p in found["parameters"]
        ),
    )  # fmt: skip
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in found["bytes"].items())
    say()
    say(f"memory: {size_text(sum(found['bytes'].values()))}", f"({parts})")
