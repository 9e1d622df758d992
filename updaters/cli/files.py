"""Opens whichever kind of model file the command was given."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Literal

import numpy as np

from updaters.checkpoint.container import SAFETENSORS, ZIP, other_kind
from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.cli.output import progress
from updaters.config.problems import located
from updaters.config.training import TrainingConfig
from updaters.errors import ConfigError
from updaters.interop import dl4j
from updaters.training.optimizer import Optimizer, load
from updaters.training.run import run_of
from updaters.training.snapshots import snapshot

Kind = Literal["checkpoint", "dl4j", "safetensors"]


def kind_of(path: str) -> Kind:
    """By content, since DL4J's zips are often named .bin."""
    place, start = locate(path), np.zeros(9, np.uint8)
    if place.kind() != "file":
        return "checkpoint"  # whose reader says what is wrong
    with closing(place.open()) as reader:
        reader.read_into(start, 0)
    kinds: dict[str | None, Kind] = {ZIP: "dl4j", SAFETENSORS: "safetensors"}
    return kinds.get(other_kind(start.tobytes()), "checkpoint")


def open_config(path: str) -> TrainingConfig:
    with locate(path).as_local_file() as local, located(path):
        return TrainingConfig.load(local)


def open_optimizer(
    path: str, layers: Sequence[str], config: TrainingConfig | None = None
) -> Optimizer:
    match kind_of(path):
        case "dl4j":
            if not all("=" in layer for layer in layers):
                raise ConfigError("--layer takes TYPE=KNOWN_TYPE, such as CustomLayer=DenseLayer.")
            return dl4j.load(path, layers=dict(layer.split("=", 1) for layer in layers))
        case "safetensors":
            if config is None:
                raise ConfigError(
                    f"{path} holds weights alone. Say how to train them with --config."
                )
            from updaters.interop import safetensors

            return safetensors.load(path, config)
    return load(path)


@contextmanager
def open_source(path: str, layers: Sequence[str] = ()) -> Iterator[Source]:
    """A verified checkpoint or DL4J zip. A checkpoint's rules need not be registered."""
    if kind_of(path) == "dl4j":
        yield Source.of(snapshot(run_of(open_optimizer(path, layers))), str(path))
        return
    with Source.open(locate(path)) as source:
        with progress("verifying") as report:
            source.verify(progress=report)
        source.extras()
        yield source
