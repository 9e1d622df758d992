"""`updaters check --model`: what a config does to each parameter, and the memory that it needs."""

from collections.abc import Sequence
from typing import Any

from updaters.arrays import DType
from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.cli.files import kind_of, open_optimizer
from updaters.cli.output import say, size_text, table
from updaters.config.training import TrainingConfig
from updaters.state.buffers import buffer_plan
from updaters.state.catalog import Catalog


def catalog_of(config: TrainingConfig, model: str, layers: Sequence[str]) -> tuple[Catalog, DType]:
    if kind_of(model) == "checkpoint":
        with Source.open(locate(model)) as source:
            shapes = {name: saved.shape for name, saved in source.run.parameters.items()}
            catalog, dtype = (
                Catalog(config, shapes, tied=source.run.tied),
                source.buffers["params"][0],
            )
    else:
        optimizer = open_optimizer(model, layers, TrainingConfig.parse({"type": "Sgd"}))
        catalog, dtype = Catalog.like(optimizer.layout, config), optimizer.params.flat.dtype
    return catalog, dtype


def report(config: TrainingConfig, model: str, layers: Sequence[str]) -> dict[str, Any]:
    catalog, dtype = catalog_of(config, model, layers)
    plan = buffer_plan(catalog, dtype)
    return {
        "config": config.to_dict(),
        "bytes": {name: kind.itemsize * size for name, (kind, size) in plan.items()},
        "parameters": [
            {
                "name": name,
                "shape": entry.shape,
                "groups": entry.settings.groups,
                "frozen": entry.frozen,
                "updater": entry.updater.to_dict(),
                "state_size": entry.state.stop - entry.state.start,
            }
            for name, entry in catalog.items()
        ],
    }


def show(found: dict[str, Any]) -> None:
    table(
        ("parameter", "shape", "groups", "updater", "state values"),
        (
            (
                p["name"], p["shape"], ",".join(map(str, p["groups"])) or "-",
                "frozen" if p["frozen"] else p["updater"]["type"], f"{p['state_size']:,}",
            )
            for p in found["parameters"]
        ),
    )  # fmt: skip
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in found["bytes"].items())
    say()
    say(f"memory: {size_text(sum(found['bytes'].values()))} ({parts})")
