"""Fills a run from a checkpoint, by name. Everything is checked before anything is written."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import numpy as np

from updaters.arrays import Array, Geometry, is_finite
from updaters.checkpoint import health
from updaters.checkpoint.source import Source, Transfer
from updaters.checkpoint.storage import Place
from updaters.config.base import differences
from updaters.config.slots import shares_state
from updaters.errors import CheckpointError, ConfigError, brief, bullets, listed, warn
from updaters.state.buffers import PER_WEIGHT, Buffers, buffer_plan
from updaters.state.catalog import Catalog
from updaters.training.run import Companion, Run
from updaters.training.saved import SavedRun
from updaters.training.team import Team
from updaters.training.window import Window

Winner = Literal["current", "saved"] | None


@dataclass
class Restoration:
    """A restore that has passed its checks, and has changed nothing yet."""

    saved: SavedRun
    buffers: Buffers
    transfers: list[Transfer]

    def carry_out(self, run: Run) -> None:
        saved, buffers, catalog = self.saved, self.buffers, self.buffers.catalog
        record = saved.record
        saved.source.copy(self.transfers)
        if "average" not in saved.source.buffers:
            buffers.restart_average()
        if run.window.calls and not record.accumulation.calls and "accumulator" in buffers.flat:
            buffers.flat["accumulator"][:] = 0  # an empty one is not in a checkpoint
        # A tied parameter may have been saved under another of its names.
        saved_names = {name: saved.catalog[name].name for name in catalog}
        run.reset(buffers, {name: saved.histories[saved_names[name]] for name in catalog})
        run.tuning = saved.tuning.carried_to(catalog, saved_names)
        run.window = Window(
            np.array([record.parameters[saved_names[name]].pending == "all" for name in catalog]),
            {catalog[name].number: [rows] for name, rows in saved.pending_rows.items()},
            **dict(record.accumulation),
        )
        run.iteration[0], run.epoch = record.iteration, record.epoch
        run.skipped_steps = record.skipped_steps
        run.extra, run.attachments = saved.extra, saved.attachments


def restore_file(run: Run, place: Place, winner: Winner) -> None:
    with ExitStack() as files:
        source = run.team.together(lambda: files.enter_context(Source.open(place)))
        if len(set(run.team.each(lambda: source.files[0].checksum))) > 1:
            raise CheckpointError(f"the ranks were given different checkpoints; here, {place}.")
        restore(run, source, winner)
        warn_if_diverged(source, run)


def warn_if_diverged(source: Source, run: Run) -> None:
    names = health.hinted(source.run)
    if names is None:
        names = [
            x for x in run.catalog if not run.catalog[x].frozen and not is_finite(run.params[x])
        ]
    if names:
        warn(
            f"{source.name} has NaN or infinite weights in {listed(names)}: that run had diverged."
        )


def restore(run: Run, source: Source, winner: Winner = None, with_params: bool = True) -> None:
    companions = run.companions if with_params else {}

    def carry_out() -> None:
        run.team.meet("restore")
        run.torn_by = f"restoring {source.name}"  # until the run is reset
        run.team.together(lambda: restoration.carry_out(run))
        for name, companion in companions.items():
            companion.restore(run.attachments.pop(name, None))
        run.weights_changed()

    with run.turns.lock:
        run.check_training("restore")
        restoration = run.team.together(
            lambda: _checked(run, source, winner, companions, with_params)
        )
        run.change("restore", carry_out)


def load_run(source: Source, mmap: bool = False) -> Run:
    saved = SavedRun(source)
    source.verify()
    if mmap and len(source.files) > 1:
        raise CheckpointError(
            f"{source.name} is sharded, so it cannot be mapped. Load it without mmap."
        )
    names = [name for name in source.run.sizes() if name in source.buffers]
    mapped = {name: source.files[0].mapped(name) for name in names} if mmap else {}
    buffers = Buffers(saved.catalog, saved.dtype, mapped)
    transfers = [Transfer(name, 0, buffers.flat[name]) for name in names if not mmap]
    buffers.given = set()  # a map of the file is the run's own, not the caller's
    Restoration(saved, buffers, transfers).carry_out(run := Run(buffers))
    return run


def _checked(
    run: Run,
    source: Source,
    winner: Winner,
    companions: Mapping[str, Companion],
    with_params: bool,
) -> Restoration:
    team = run.team
    if winner not in (None, "current", "saved"):
        raise ConfigError(f'restore: expected config="current" or "saved", got {brief(winner)}.')
    saved = SavedRun(source)
    faults = list(_model_faults(run, saved))
    for name, companion in companions.items():
        faults += companion.check(saved.attachments.get(name))
    if faults:
        raise CheckpointError(
            f"{source.name} does not fit this model, so nothing was restored:{bullets(faults)}\n"
            "To carry its state into a changed model, use updaters.load(path).rebuild(params)."
        )
    buffers = run.buffers
    if saved.catalog.config != run.catalog.config:
        if winner is None:
            raise _config_error(run, saved)
        if winner == "saved":
            buffers = _relaid(buffers, Catalog.like(run.catalog, saved.catalog.config), team)
    if buffers.catalog.config != saved.catalog.config or buffers.catalog.tied != saved.catalog.tied:
        _check_state_fits(buffers, saved)
    transfers = list(_transfers(buffers, saved, with_params))
    # A rank reads only its share; between them the ranks check it all.
    source.verify(transfers if team.size > 1 or not source.files else None)
    return Restoration(saved, buffers, transfers)


def _model_faults(run: Run, saved: SavedRun) -> Iterator[str]:
    here, there = _name_sets(run.catalog), _name_sets(saved.catalog)
    for name, names in here.items():
        if name not in there:
            yield f"{name!r} is missing from the checkpoint"
        elif (now := run.catalog[name].shape) != (then := saved.catalog[name].shape):
            yield f"{name!r} has the shape {now}, but was saved as {then}"
        elif names != there[name]:
            yield f"{name!r} is tied as {sorted(names)}, but was saved as {sorted(there[name])}"
    yield from (
        f"{name!r} is unexpected: only the checkpoint has it" for name in there if name not in here
    )
    if run.buffers.dtype != saved.dtype:
        yield f"the parameters' dtype is {run.buffers.dtype}, but was saved as {saved.dtype}"


def _name_sets(catalog: Catalog) -> dict[str, set[str]]:
    """For each name, all the names of its parameter."""
    sets = {name: {name} for name in catalog}
    for alias, first in catalog.tied.items():
        sets[alias] = sets[first]
        sets[first].add(alias)
    return sets


def _config_error(run: Run, saved: SavedRun) -> CheckpointError:
    changed = differences(saved.catalog.config.to_dict(), run.catalog.config.to_dict())
    lines = [f"{path}: saved {brief(then)}, now {brief(now)}" for path, then, now in changed]
    return CheckpointError(
        f"{saved.source.name} was saved under another config, so nothing was restored:{bullets(lines)}\n"
        'Pass config="current" to go on under the new one with the saved state, or config="saved".'
    )


def _check_state_fits(buffers: Buffers, saved: SavedRun) -> None:
    """Whether the saved state means the same under the current config."""
    faults = []
    for name, entry in buffers.catalog.items():
        before = saved.catalog[name]
        if entry.frozen != before.frozen:
            faults.append(f"{name!r} is {'frozen' if entry.frozen else 'no longer frozen'}")
        elif not entry.frozen and not shares_state(entry.updater, before.updater, entry.shape):
            faults.append(
                f"{name!r} has {before.updater.type}'s state {list(before.slots)}, and now needs "
                f"{entry.updater.type}'s {list(entry.slots)}"
            )
    then, now = saved.source.buffers["state"][0], buffers.flat["state"].dtype
    if then != now:
        faults.append(f"the state's dtype is {now}, but was saved as {then}")
    if saved.record.accumulation.calls >= buffers.catalog.config.accumulate:
        faults.append(f"{saved.record.accumulation.calls} gradients are waiting to be applied")
    if faults:
        raise CheckpointError(
            f"the state in {saved.source.name} does not fit the current config:{bullets(faults)}\n"
            "To keep what can be kept, use updaters.load(path).rebuild(params, config=...)."
        )
    if "average" in saved.source.buffers and buffers.catalog.config.ema is None:
        warn(f"{saved.source.name} has a moving average, which the current config drops.")
    saved.tuning.warn_of_hidden_rates(
        buffers.catalog, {name: name for name in buffers.catalog}, saved.source.name
    )


def _relaid(old: Buffers, catalog: Catalog, team: Team) -> Buffers:
    """Buffers for another config, in the same memory wherever that still fits."""
    before, after = buffer_plan(old.catalog, old.dtype), buffer_plan(catalog, old.dtype)
    kept = [name for name in after if before.get(name) == after[name]]
    if team.size > 1:  # the shares may move
        kept = ["params", "grads"]
    if "state" in old.given and "state" not in kept:
        raise CheckpointError(
            f"the saved config needs {after['state'][1]} {after['state'][0]} state values, which do "
            "not fit the buffer that you gave. Lay the optimizer out with the saved config."
        )
    buffers = Buffers(
        catalog, old.dtype, {name: old.flat[name] for name in kept}, team.owned(catalog)
    )
    buffers.given = old.given
    return buffers


def _transfers(buffers: Buffers, saved: SavedRun, with_params: bool) -> Iterator[Transfer]:
    def transfer(buffer: str, start: int, flat: Array, here: Geometry, there: Geometry) -> Transfer:
        if here.axes == there.axes or not flat.size:
            return Transfer(buffer, start, flat)
        if flat.size < here.size:
            raise CheckpointError(
                f"{name!r} was saved with its axes in the order {there.axes}, and a share of it "
                f"cannot be read in the order {here.axes}. Give it the saved order."
            )
        return Transfer(buffer, start, here.view(flat).transpose(there.axes))

    for name, entry in buffers.catalog.items():
        before, part = saved.catalog[name], buffers.parts[name]
        geometries = entry.geometry, before.geometry
        if with_params:
            yield transfer(
                "params", before.params.start, buffers.flat["params"][entry.params], *geometries
            )
        for slot, (start, flat) in zip(part.slots, part.extents("state", before), strict=True):
            yield transfer(
                "state", start, flat, entry.slots[slot].geometry, before.slots[slot].geometry
            )
        for buffer in PER_WEIGHT:
            if buffer in saved.source.buffers:
                for start, flat in part.extents(buffer, before):
                    yield transfer(buffer, start, flat, *geometries)
