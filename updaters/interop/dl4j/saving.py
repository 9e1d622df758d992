"""From an Optimizer back to a zip that DL4J resumes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ConfigDict

from updaters.arrays import is_float
from updaters.checkpoint.places import locate
from updaters.checkpoint.records import ByName, JsonObject, Record, validated
from updaters.checkpoint.storage import PathLike
from updaters.config.base import differences
from updaters.config.schedule import Schedule
from updaters.config.settings import Settings
from updaters.drops import Drop, Drops
from updaters.errors import CheckpointError, ConfigError, bullets, listed
from updaters.interop.dl4j import archive, constraints
from updaters.interop.dl4j.blocks import state_places
from updaters.interop.dl4j.layers import Json, Role
from updaters.interop.dl4j.legacy import updater_key
from updaters.interop.dl4j.network import Layer, Network, Parameter
from updaters.interop.named import SETTINGS, left_behind
from updaters.rules.sgd import Sgd
from updaters.training.optimizer import Optimizer
from updaters.training.run import run_of
from updaters.training.save import check_export


class _Carried(Record):
    """What `load` attaches. It may have come through a file, so it is not trusted."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    configuration: np.ndarray
    layers: JsonObject
    entries: ByName[np.ndarray]
    pretrain_state: ByName[ByName[np.ndarray]]
    has_constraints: bool = False
    """Whether the config was given the network's constraints. Before format 3, it was not."""


def save(optimizer: Optimizer, path: PathLike, *, drop: Drop = ()) -> None:
    """Write a run that came from `load`, under its present config and rates.

    What a zip has no place for is an error, unless `drop` names it.
    """
    run, drops = run_of(optimizer), Drops(drop)
    run.check_training("save")
    run.check_whole()
    carried = run.attachments.get("dl4j")
    if carried is None:
        raise CheckpointError(
            "a DL4J zip describes the network, and this run has no such description: only one that "
            "came from dl4j.load can be written back."
        )
    validated(_Carried, carried, "the run's DL4J attachment")
    network = Network(
        carried["configuration"].tobytes(), carried["layers"], "the run's DL4J network"
    )
    shapes = {name: parameter.geometry.shape for name, parameter in network.parameters.items()}
    now = {name: parameter.shape for name, parameter in optimizer.layout.items()}
    if changed := [name for name, _, _ in differences(shapes, now)]:
        raise CheckpointError(
            f"cannot write {path}: {listed(changed)} no longer match the DL4J network."
        )

    for part, what in left_behind(optimizer.config).items():
        drops.add(part, what)
    wanted: dict[str, Settings] = {}
    for layer in network.layers:
        try:
            own = {p.name: _wanted(optimizer, p, drops) for p in layer.parameters}
            _rewrite(layer, own)
        except ConfigError as error:
            raise CheckpointError(f"cannot write {path}: layer {layer.name!r}: {error}") from None
        wanted |= own
    network.json.update(iterationCount=optimizer.iteration, epochCount=optimizer.epoch)
    text = json.dumps(network.json, indent=2)

    # Reading it back shows what DL4J will make of it, and which blocks it will form.
    written = Network(text, carried["layers"], str(path))
    if faults := [
        fault for name, p in written.parameters.items() for fault in _faults(p, wanted[name])
    ]:
        raise CheckpointError(
            f"cannot write {path}: a DL4J layer has one setting for its weights and one for its "
            f"biases, so it cannot hold:{bullets(faults)}"
        )
    params = np.concatenate(
        [p.geometry.flatten(optimizer.params[name]) for name, p in written.parameters.items()]
    )
    state = _packed_state(optimizer, written, carried["pretrain_state"], drops)
    if added := [note for note in written.notes if note not in network.notes]:
        raise CheckpointError(f"cannot write {path}: DL4J would train it wrongly:{bullets(added)}")
    drops.check(f"writing {path}")
    check_export(locate(path), run)
    archive.write(path, text, params, state, carried["entries"])


def _wanted(optimizer: Optimizer, parameter: Parameter, drops: Drops) -> Settings:
    """The parameter's settings, with the rate that it has by now."""
    name, run = parameter.name, run_of(optimizer)
    hyperparameters = run.progress.hyperparameters
    settings = hyperparameters.settings_of(name)
    bounds = constraints.as_dl4j_has_them(
        settings.constraints, len(parameter.geometry.shape), settings.axes
    )
    if not (bounds or run.attachments["dl4j"].get("has_constraints")):
        bounds = parameter.settings.constraints
    settings = replace(settings, constraints=() if settings.frozen else bounds)
    if settings.frozen and not parameter.settings.frozen:
        drops.add("frozen", f"{name!r}, which becomes Sgd at a rate of 0")
        return replace(settings, updater=Sgd(learning_rate=0), regularization=(), frozen=False)
    if settings.frozen or not settings.updater.has_learning_rate:
        return settings
    rate, plateau = hyperparameters.source_of(name), hyperparameters.plateau
    if not isinstance(rate, Schedule):
        rate = optimizer.learning_rate(name)
    elif settings.learning_rate_scale != 1 or (plateau and plateau.learning_rate != 1):
        raise ConfigError(f"DL4J cannot scale the schedule of {name!r}. Scale its own fields.")
    return replace(settings, updater=settings.updater.with_learning_rate(rate))


def _rewrite(layer: Layer, wanted: Mapping[str, Settings]) -> None:
    """Write the `wanted` settings into a layer's JSON. Fields that mean the same are left alone."""
    trained = [p for p in layer.parameters if not p.settings.frozen and not wanted[p.name].frozen]
    changes: Json = {}
    key = updater_key(layer.fields[0])
    for parameter in trained:
        now, then = wanted[parameter.name], parameter.settings
        is_bias = parameter.role is Role.BIAS
        if now.updater != then.updater and (is_bias or parameter.role in (Role.WEIGHT, Role.PLAIN)):
            changes["biasUpdater" if is_bias else key] = now.updater.to_dl4j()
        if now.regularization != then.regularization:
            changes["regularizationBias" if is_bias else "regularization"] = [
                x.to_dl4j() for x in now.regularization
            ]
        if now.clip != then.clip:
            changes |= now.clip.to_dl4j() if now.clip else {"gradientNormalization": "None"}
    if any(wanted[p.name].constraints != p.settings.constraints for p in trained):
        by_key = {
            p.name.rpartition(".")[2][layer.directions :]: (
                len(p.geometry.shape),
                wanted[p.name].constraints,
            )
            for p in trained
        }
        unknown = [
            x for x in layer.fields[0].get("constraints") or () if not constraints.is_known(x)
        ]
        changes["constraints"] = constraints.write(by_key) + unknown
    if "RampSchedule" in json.dumps(changes):
        raise ConfigError("DL4J cannot read a Ramp schedule back. Use a Map.")
    if layer.fields[0].get("biasUpdater") is None and any(p.role is Role.BIAS for p in trained):
        # Without an updater of their own, biases follow the weights'.
        before = layer.fields[0][key]
        bias = changes.pop("biasUpdater", before)
        if bias != changes.get(key, before):
            changes["biasUpdater"] = bias
    for fields in layer.fields:
        fields.update(changes)


def _faults(written: Parameter, wanted: Settings) -> list[str]:
    if wanted.frozen != written.settings.frozen:
        return [f"{written.name!r} being unfrozen"]
    if wanted.frozen:
        return []
    return [
        f"the {field} of {written.name!r}"
        for field in SETTINGS
        if getattr(wanted, field) != getattr(written.settings, field)
    ]


def _packed_state(
    optimizer: Optimizer, network: Network, resting: Mapping[str, Any], drops: Drops
) -> Any:
    """The optimizer's state as DL4J's one flat vector. `resting` is that of pretraining's parameters."""
    slices, length = state_places(network, has_blocks=True)
    state = np.empty(length, optimizer.params.flat.dtype)
    for name, slots in slices.items():
        parameter = network.parameters[name]
        if parameter.pretrain:
            kept = resting.get(name, {})
            fits = kept.keys() == slots.keys() and all(
                x.shape == (parameter.geometry.size,) and is_float(x.dtype) for x in kept.values()
            )
            values = kept if fits else parameter.settings.updater.slots()
        else:
            values = {
                slot: parameter.geometry.flatten(x) for slot, x in optimizer.state[name].items()
            }
            corrects_bias = hasattr(parameter.settings.updater, "beta1")
            counts = run_of(optimizer).progress.history(name).counts
            if corrects_bias and counts != [optimizer.iteration]:
                drops.add("step_counts", f"that of {name!r}, as DL4J uses the iteration")
        for slot, at in slots.items():
            with np.errstate(over="ignore"):
                state[at] = values[slot]
            if ((state[at] == 0) != (values[slot] == 0)).any() or np.isinf(state[at]).any():
                drops.add("precision", f"the state of {name!r} that is beyond {state.dtype}")
    return state
