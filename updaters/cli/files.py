"""Opens whichever kind of model file the command was given."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from updaters.checkpoint.atomic import failing_as
from updaters.checkpoint.source import Source
from updaters.cli.output import progress
from updaters.config.training import TrainingConfig
from updaters.errors import ConfigError
from updaters.interop import dl4j
from updaters.training.optimizer import Optimizer, load
from updaters.training.run import run_of
from updaters.training.saving import snapshot

Kind = Literal["checkpoint", "dl4j", "safetensors"]


def kind_of(path: Path) -> Kind:
    """By content, since DL4J's zips are often named .bin."""
    if not path.is_file():
        return "checkpoint"  # whose reader says what is wrong
    with failing_as(f"read {path}"), path.open("rb") as file:
        start = file.read(9)
    return (
        "dl4j"
        if start.startswith(b"PK\x03\x04")
        else "safetensors"
        if start[8:] == b"{"
        else "checkpoint"
    )


def open_optimizer(
    path: Path, layers: Sequence[str], config: TrainingConfig | None = None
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
def open_source(path: Path, layers: Sequence[str] = ()) -> Iterator[Source]:
    """A verified checkpoint or DL4J zip. A checkpoint's rules need not be registered."""
    if kind_of(path) == "dl4j":
        yield Source.of(snapshot(run_of(open_optimizer(path, layers))), str(path))
        return
    with Source.open(path) as source:
        with progress("verifying") as report:
            source.verify(progress=report)
        source.decoded([source.run.extra, source.run.attachments])
        yield source
