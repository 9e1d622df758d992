"""Opens and writes whichever kind of file the command was given."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from updaters.checkpoint import upgrade
from updaters.checkpoint.directory import Directory
from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import Place, kind_in
from updaters.cli.output import progress
from updaters.cli.trainer_folders import best_save, saves_in
from updaters.cli.weights import WITHOUT_STATE, Weights, weights_alone
from updaters.config import dl4j_json, registry, text
from updaters.config.metrics import is_loss
from updaters.config.problems import located
from updaters.config.training import TrainingConfig
from updaters.config.updater import UpdaterConfig
from updaters.drops import Drop, Drops
from updaters.errors import CheckpointError, ConfigError, brief, warn
from updaters.file_kinds import Kind
from updaters.interop import dl4j
from updaters.interop.dl4j import nd4j
from updaters.interop.dl4j.loading import layout_of
from updaters.interop.dl4j.network import Network
from updaters.interop.model_files import is_model
from updaters.state.layout import Layout
from updaters.training.latest import open_latest
from updaters.training.optimizer import Optimizer, over
from updaters.training.restore import load_run, warn_if_diverged
from updaters.training.run import run_of
from updaters.training.save import contents


def kind_of(path: str) -> Kind | None:
    """The kind of a file, by its content, since DL4J's zips are often named .bin.

    A model's folder or index counts as safetensors.
    """
    if is_model(place := locate(path)):
        return Kind.SAFETENSORS
    if place.kind() != "file":
        return None  # its reader says what is wrong
    with closing(place.open()) as reader:
        return kind_in(reader)


def is_directory(path: str) -> bool:
    """Whether it is a directory of a run's checkpoints, and not a safetensors model's folder."""
    return (place := locate(path)).kind() == "directory" and not is_model(place)


def best_in(directory: str) -> tuple[str, str] | None:
    """The best file and its metric: the newest file's `keep_best`, or else its only loss."""
    if saves_in(directory):
        return best_save(directory)
    store = Directory(locate(directory))
    files = (store.read(name) for name in reversed(store.names()))
    if (last := next((x.store for x in files if x and x.store and x.store.metrics), None)) is None:
        return None
    losses = [*filter(is_loss, last.metrics)]
    if (metric := last.keep_best or (losses[0] if len(losses) == 1 else None)) is None:
        return None
    best = Directory(store.place, keep_best=metric, minimize=last.minimize).best()
    return None if best is None else (str((store.place / best.name).shown), metric)


def chosen(path: str, best: bool) -> str:
    """The file to read. In a run's directory, that is the best one or the latest undamaged one."""
    saves = saves_in(path)
    if not (is_directory(path) or (best and saves)):
        if best:
            raise ConfigError(
                f"--best chooses among a run's checkpoints, but {path} is no directory of them."
            )
        return path
    if not best:
        return saves[-1] if saves else open_latest(locate(path), _verified)
    if (found := best_in(path)) is None:
        raise ConfigError(
            f"{path} does not say which metric is best. Look at it with inspect, and name the file."
        )
    return found[0]


def _verified(place: Place) -> str:
    with Source.open(place) as source:
        source.verify()
    return str(place.shown)


def expanded(paths: Sequence[str]) -> list[str]:
    """The paths, with each directory replaced by its checkpoints in numerical order."""
    found = []
    for path in paths:
        if not is_directory(path):
            found.append(path)
            continue
        if saves := saves_in(path):
            found += saves
            continue
        entries = (place := locate(path)).entries()
        if not (names := [x for x in entries if x.lower().endswith(".ckpt") and not entries[x]]):
            raise CheckpointError(f"{path} is a directory without any .ckpt file.")
        names.sort(key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name))
        found += [str((place / name).shown) for name in names]
    return found


def open_config(path: str, layers: Sequence[str] = ()) -> TrainingConfig:
    """A config file, or the config in a checkpoint or a DL4J network."""
    match kind_of(path):
        case Kind.ZIP:
            return open_optimizer(path, layers).config
        case Kind.CHECKPOINT:
            with Source.open(locate(path)) as source, located(path):
                return upgrade.config_of(source.run)
        case Kind.SAFETENSORS:
            raise ConfigError(f"{path} holds weights alone, and no config. Give it as --model.")
    if (network := network_in(path, layers)) is not None:
        return network.config
    with locate(path).as_local_file() as local, located(path):
        return TrainingConfig.load(local)


def network_in(path: str, layers: Sequence[str]) -> Layout | None:
    """The layout of a DL4J network's JSON, or None if the file is something else."""
    with suppress(ConfigError), locate(path).as_local_file() as local:
        if dl4j_json.is_network(data := text.read_file(local)):
            layout = layout_of(Network(json.dumps(data), _hints(layers), path))
            try:
                dtype = nd4j.dtype_named(str(data.get("dataType") or "FLOAT"))
            except ValueError as error:
                raise CheckpointError(f"{path}: dataType: {error}.") from None
            return Layout.of(layout.config, [replace(x, dtype=dtype) for x in layout.values()])
    return None


def _hints(layers: Sequence[str]) -> dict[str, str]:
    if not all("=" in layer for layer in layers):
        raise ConfigError("--layer takes TYPE=KNOWN_TYPE, such as CustomLayer=DenseLayer.")
    return dict(layer.split("=", 1) for layer in layers)


def changed(config: TrainingConfig, settings: Sequence[str] | None) -> TrainingConfig:
    """The config with each `--set PATH=VALUE` applied. A value is JSON, or else plain text."""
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
        new = config.override(changes)
    if any(path.startswith("updater.learning_rate") for path in changes):
        for number, (old, group) in enumerate(zip(config.groups, new.groups, strict=False)):
            if old == group and _has_own_rate(group.updater):
                warn(
                    f"groups.{number}.updater.learning_rate is another rate, which stays as it is."
                )
    return new


def _has_own_rate(updater: UpdaterConfig | Mapping[str, Any] | None) -> bool:
    if isinstance(updater, UpdaterConfig):
        return updater.has_learning_rate
    return "learning_rate" in (updater or ())


def open_optimizer(
    path: str,
    layers: Sequence[str],
    config: TrainingConfig | None = None,
    drop: Drop = (),
    for_weights: bool = False,
) -> Optimizer:
    """Load a checkpoint, a DL4J zip or a safetensors model.

    `config` is for safetensors, which has none. With `for_weights`, the rules need not be registered.
    """
    Drops(drop)  # refuses an unknown part, whichever kind of file this is
    with progress("reading"):
        match kind_of(path):
            case Kind.ZIP:
                return dl4j.load(path, layers=_hints(layers), drop=drop)
            case Kind.SAFETENSORS:
                if config is None and not for_weights:
                    raise ConfigError(
                        f"{path} holds weights alone. Say how to train them with --config."
                    )
                from updaters.interop import safetensors

                return safetensors.load(path, config or WITHOUT_STATE)
        with Source.open(locate(path)) as source:
            if for_weights and not _is_known(source):
                return weights_alone(source)
            run = load_run(source, may_lack_weights=True)
            warn_if_diverged(source, run)
        return over(run, Optimizer)


def _is_known(source: Source) -> bool:
    """Whether all the types in its config are registered."""
    with suppress(ConfigError):
        upgrade.config_of(source.run)
        return not registry.unregistered(source.run.own_types or ())
    return False


@contextmanager
def open_source(path: str, layers: Sequence[str] = ()) -> Iterator[Source]:
    """A verified checkpoint, DL4J zip or safetensors model. A checkpoint's rules need not be registered."""
    if (kind := kind_of(path)) in (Kind.ZIP, Kind.SAFETENSORS):
        found = contents(run_of(open_optimizer(path, layers, for_weights=True)))
        yield (Source if kind is Kind.ZIP else Weights).of(found, path)
        return
    with Source.open(locate(path)) as source:
        with progress("verifying") as report:
            source.verify(progress=report)
        source.extras()
        yield source


def check_target(path: str, force: bool, suffixes: Sequence[str]) -> str:
    """The suffix of an output file. It refuses another suffix, and an existing file unless forced."""
    if (suffix := PurePath(locate(path).name).suffix.lower()) not in suffixes:
        raise ConfigError(f"{path}: expected a name that ends in one of {', '.join(suffixes)}.")
    if locate(path).kind() and not force:
        raise ConfigError(f"{path} exists. Choose another name, or pass --force.")
    return suffix
