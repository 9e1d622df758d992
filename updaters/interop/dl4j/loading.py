"""From a DL4J zip to an Optimizer."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from updaters.checkpoint.storage import PathLike
from updaters.config.base import plain
from updaters.drops import Drop, Drops
from updaters.errors import bullets, warn
from updaters.interop.dl4j import archive
from updaters.interop.dl4j.blocks import state_places
from updaters.interop.dl4j.network import Network
from updaters.interop.named import config_for
from updaters.state.layout import Layout
from updaters.training.optimizer import Optimizer
from updaters.training.run import CANNOT_STEP, run_of


def layout_of(network: Network) -> Layout:
    parameters = network.parameters.items()
    return Layout(
        config_for({name: x.settings for name, x in parameters}),
        {name: x.geometry.shape for name, x in parameters},
        order={name: x.geometry.axes for name, x in parameters},
    )


def load(path: PathLike, *, layers: Mapping[str, Any] | None = None, drop: Drop = ()) -> Optimizer:
    """The run in a ModelSerializer zip. DL4J's "0_W" is "0.W" here.

    `layers` explains layer types that are not DL4J's own. By type or by layer name, it gives a
    known type with the same parameters, or the shapes by key in storage order. Matrices are then
    in F order and others in C order, unless given as `(shape, order)`.

    A run that needs what we lack, such as a line search, can be read and converted. It refuses
    to step, unless `drop` names that.
    """
    custom, drops = plain(layers or {}), Drops(drop)
    with archive.reading(path) as zipped:
        text = zipped.configuration()
        network = Network(text, custom, zipped.name)
        parameters = network.parameters
        params = zipped.vector(
            archive.COEFFICIENTS, sum(p.geometry.size for p in parameters.values())
        )
        slices, length = state_places(network, network.has_blocks)
        state = zipped.vector(archive.STATE, length) if archive.STATE in zipped.entries else None
        others = zipped.others()

    optimizer = Optimizer.from_buffers(layout_of(network), params=params, initialize=True)
    run = run_of(optimizer)
    run.progress.set(epoch=network.epoch)
    run.progress.counts[:] = network.iteration  # DL4J has no count but the iteration
    resting: dict[str, dict[str, Any]] = {}
    if state is not None:
        for name, slots in slices.items():
            values = {slot: state[at] for slot, at in slots.items()}
            if parameters[name].pretrain:
                resting[name] = copy.deepcopy(values)
            else:
                for slot, held in run.memory.slots(name).items():
                    held.assign(values[slot])
    run.attachments["dl4j"] = {
        "configuration": np.frombuffer(text, np.uint8),
        "layers": custom,
        "entries": others,
        "pretrain_state": resting,
        "has_constraints": True,
    }

    run.take_over(network.iteration)
    for part, what in network.lacking:
        drops.add(part, what)
    if refusal := drops.refusal("stepping this DL4J network here"):
        run.attachments[CANNOT_STEP] = f"{refusal} It is an option of dl4j.load."
    notes = list(network.notes)
    if state is None and length and (network.iteration or "updater.bin" in others):
        notes.append(f"it has no {archive.STATE}, so the state starts afresh, as it would in DL4J")
    if notes:
        warn(f"{zipped.name} is read as it is, but:{bullets(notes)}")
    return optimizer
