"""Opens and writes whichever kind of file the command was given."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import PurePath
from typing import Any

from updaters.checkpoint import upgrade
from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import kind_in
from updaters.cli.output import progress
from updaters.config import text
from updaters.config.problems import located
from updaters.config.training import TrainingConfig
from updaters.drops import Drop, Drops
from updaters.errors import CheckpointError, ConfigError, brief
from updaters.file_kinds import Kind
from updaters.interop import dl4j
from updaters.training.optimizer import Optimizer, over
from updaters.training.restore import load_run, warn_if_diverged
from updaters.training.run import run_of
from updaters.training.save import contents

# For a safetensors file that is only read.
WITHOUT_STATE = TrainingConfig.parse({"type": "Sgd"})


def kind_of(path: str) -> Kind | None:
    """By content, since DL4J's zips are often named .bin."""
    if (place := locate(path)).kind() != "file":
        return None  # its reader says what is wrong
    with closing(place.open()) as reader:
        return kind_in(reader)


def is_directory(path: str) -> bool:
    return locate(path).kind() == "directory"


def expanded(paths: Sequence[str]) -> list[str]:
    """With a directory's checkpoints in its place, in the order of the numbers in their names."""
    found = []
    for path in paths:
        if not is_directory(path):
            found.append(path)
            continue
        entries = (place := locate(path)).entries()
        if not (names := [x for x in entries if x.lower().endswith(".ckpt") and not entries[x]]):
            raise CheckpointError(f"{path} is a directory without any .ckpt file.")
        names.sort(key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name))
        found += [str((place / name).shown) for name in names]
    return found


def open_config(path: str, layers: Sequence[str] = ()) -> TrainingConfig:
    """A config file, or the config in a checkpoint or a DL4J zip."""
    match kind_of(path):
        case Kind.ZIP:
            return open_optimizer(path, layers).config
        case Kind.CHECKPOINT:
            with Source.open(locate(path)) as source, located(path):
                return upgrade.config_of(source.run)
    with locate(path).as_local_file() as local, located(path):
        return TrainingConfig.load(local)


def changed(config: TrainingConfig, settings: Sequence[str] | None) -> TrainingConfig:
    """After each `--set PATH=VALUE`. A value is JSON, or else plain text."""
    changes: dict[str, Any] = {}
    with located("--set"):
        for setting in settings or ():
            path, equals, value = (part.strip() for part in setting.partition("="))
            if not equals:
                raise ConfigError(
                    f"expected PATH=VALUE, such as accumulate=4, got {brief(setting)}."
                )
            changes.pop(path, None)  # so that the later one also comes later
            try:
                changes[path] = text.read_json(value)
            except ConfigError:
                if value.startswith(("{", "[", '"')):
                    raise
                changes[path] = value
        return config.override(changes)


def open_optimizer(
    path: str, layers: Sequence[str], config: TrainingConfig | None = None, drop: Drop = ()
) -> Optimizer:
    """`config` is for a safetensors file, which has none."""
    Drops(drop)  # it refuses a part that there is not
    with progress("reading"):
        match kind_of(path):
            case Kind.ZIP:
                if not all("=" in layer for layer in layers):
                    raise ConfigError(
                        "--layer takes TYPE=KNOWN_TYPE, such as CustomLayer=DenseLayer."
                    )
                return dl4j.load(
                    path, layers=dict(layer.split("=", 1) for layer in layers), drop=drop
                )
            case Kind.SAFETENSORS:
                if config is None:
                    raise ConfigError(
                        f"{path} holds weights alone. Say how to train them with --config."
                    )
                from updaters.interop import safetensors

                return safetensors.load(path, config)
        with Source.open(locate(path)) as source:
            run = load_run(source, may_lack_weights=True)
            warn_if_diverged(source, run)
        return over(run, Optimizer)


@contextmanager
def open_source(
    path: str, layers: Sequence[str] = (), config: TrainingConfig | None = None
) -> Iterator[Source]:
    """A verified checkpoint or DL4J zip. A checkpoint's rules need not be registered."""
    kind = kind_of(path)
    if kind is Kind.ZIP or (kind is Kind.SAFETENSORS and config):
        yield Source.of(contents(run_of(open_optimizer(path, layers, config))), path)
        return
    with Source.open(locate(path)) as source:
        with progress("verifying") as report:
            source.verify(progress=report)
        source.extras()
        yield source


def check_target(path: str, force: bool, suffixes: Sequence[str]) -> str:
    """Its suffix, if it may be written."""
    if (suffix := PurePath(locate(path).name).suffix.lower()) not in suffixes:
        raise ConfigError(f"{path}: expected a name that ends in one of {', '.join(suffixes)}.")
    if locate(path).kind() and not force:
        raise ConfigError(f"{path} exists. Choose another name, or pass --force.")
    return suffix
