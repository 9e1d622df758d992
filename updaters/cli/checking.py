"""`updaters check --model`: what a config does to each parameter, and the memory that it needs."""

from collections.abc import Sequence
from typing import Any

from updaters.arrays import DType
from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.cli.files import WITHOUT_STATE, kind_of, open_optimizer
from updaters.cli.output import say, size_text, table
from updaters.config.training import TrainingConfig
from updaters.file_kinds import Kind
from updaters.state.catalog import Catalog
from updaters.state.shelves import Shelves
from updaters.training.run import run_of


def catalog_of(
    config: TrainingConfig, model: str, layers: Sequence[str]
) -> tuple[Catalog, dict[str, DType]]:
    if kind_of(model) in (Kind.ZIP, Kind.SAFETENSORS):
        run = run_of(open_optimizer(model, layers, WITHOUT_STATE))
        return Catalog.like(run.catalog, config), run.buffers.dtypes
    with Source.open(locate(model)) as source:
        saved = source.run
        shapes = {name: parameter.shape for name, parameter in saved.parameters.items()}
        dormant = [name for name, parameter in saved.parameters.items() if parameter.dormant]
        catalog = Catalog(config, shapes, tied=saved.tied, aliases=saved.aliases, dormant=dormant)
        return catalog, {name: source.dtype_of(name) for name in shapes}


def report(config: TrainingConfig, model: str, layers: Sequence[str]) -> dict[str, Any]:
    catalog, dtypes = catalog_of(config, model, layers)
    catalog.check_patterns()
    shelves = Shelves(catalog, dtypes)
    sizes = {name: kind.itemsize * n for name, (kind, n) in shelves.sizes.items()}
    grads = sum(
        dtypes[name].itemsize * x.geometry.size for name, x in catalog.items() if not x.dormant
    )
    return {
        "config": config.to_dict(),
        "bytes": sizes | {"grads": grads},
        "parameters": [
            {
                "name": name,
                "shape": entry.shape,
                "groups": entry.settings.groups,
                "frozen": entry.frozen,
                "trained": not entry.idle,
                "updater": entry.updater.to_dict(),
                "state_size": sum(slot.geometry.size for slot in entry.slots.values()),
                "state_bytes": sum(
                    slot.length * shelves.sizes[shelves.spots[name]["state"].buffer][0].itemsize
                    for slot in entry.slots.values()
                ),
            }
            for name, entry in catalog.items()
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
