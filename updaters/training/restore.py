"""Fills a run from a checkpoint, by name. Everything is checked before anything is written."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import numpy as np

from updaters.arrays import Array, Geometry, is_float
from updaters.checkpoint import health, replicas
from updaters.checkpoint.directory import note_opened
from updaters.checkpoint.source import Source, Transfer
from updaters.checkpoint.storage import Place
from updaters.errors import CheckpointError, ConfigError, brief, bullets, listed, warn
from updaters.state import coding
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog
from updaters.state.shelves import KINDS, Shelves, kind_of
from updaters.training import fitting, rearranging
from updaters.training.run import Run
from updaters.training.saved import SavedRun
from updaters.training.snapshots import GENERATORS, narrows_starts, own_types
from updaters.training.window import Window

Winner = Literal["current", "saved"] | None
WITHOUT_WEIGHTS = KINDS[1:]


@dataclass
class Restoration:
    """A restore that has passed its checks, and has changed nothing yet."""

    saved: SavedRun
    buffers: Buffers
    sources: Mapping[str, str]
    """What the checkpoint calls each parameter."""
    transfers: list[Transfer]
    conversions: Collection[tuple[str, str]] = ()
    """The parameters and slots that are stored in another form here."""

    def carry_out(self, run: Run) -> None:
        saved, buffers, catalog = self.saved, self.buffers, self.buffers.catalog
        record, histories = saved.record, {}
        saved.source.copy(self.transfers)
        for name, slot in self.conversions:
            self._convert(name, slot)
        # An empty accumulator is not in a checkpoint.
        if run.window.calls and not record.accumulation.calls:
            buffers.clear_accumulator()
        window = Window(np.zeros(len(catalog), bool), **dict(record.accumulation))
        for name, source in self.sources.items():
            entry, before = catalog[name], saved.catalog[source]
            if before.idle and not entry.idle:
                buffers.initialize(only=name)
                buffers.parts[name].per_weight.get("accumulator", np.empty(0))[:] = 0
            if "master" in buffers.parts[name].per_weight.keys() - saved.shelves.spots[source]:
                buffers.parts[name].per_weight["master"][:] = buffers.parts[name].weights
            if entry.frozen == before.frozen and (entry.frozen or not (entry.idle or before.idle)):
                histories[name] = saved.histories[source]
            window.dense[entry.number] = record.parameters[source].pending == "all"
            if source in saved.pending_rows:
                window.rows[entry.number] = [saved.pending_rows[source]]
        if saved.catalog.config.ema is None:
            buffers.restart_average()
        keys = {name: record.parameters[x].key or x for name, x in self.sources.items()}
        run.reset(buffers, histories)
        run.rounding_keys = {name: key for name, key in keys.items() if key != name}
        run.tuning, run.window = saved.tuning.carried_to(catalog, self.sources), window
        run.iteration[0], run.epoch = record.iteration, record.epoch
        run.skipped_steps = record.skipped_steps
        run.extra, run.attachments = saved.extra, saved.attachments
        files = saved.source.files
        run.lineage.resumed(record.iteration, record.lineage, files[0].checksum if files else None)
        # A restarted program has a file's weights only from that file.
        changed = record.parameters.keys() - saved.checksums if files else set(record.changed)
        run.base.changed.update(name for name, x in self.sources.items() if x in changed)
        run.base.checksums |= {
            name: saved.checksums[x] for name, x in self.sources.items() if x in saved.checksums
        }

    def _convert(self, name: str, slot: str) -> None:
        entry, part, source = (
            self.buffers.catalog[name],
            self.buffers.parts[name],
            self.sources[name],
        )
        here, there = entry.slots[slot], self.saved.catalog[source].slots[slot]
        saved = np.concatenate([*self.saved.source.slot_values(source, slot)])
        values = here.geometry.flatten(there.geometry.view(saved))
        piece = range(values.size) if entry.is_aside(slot) else part.piece
        coding.assign(here, part.slots[slot], values[piece.start : piece.stop])


def restore_file(run: Run, place: Place, winner: Winner, topic: str | None) -> None:
    """Replicas that start from one `topic`, a path or a directory, must get the same iteration."""

    def prepare(restoration: Restoration) -> Callable[[], None]:
        if topic is not None and run.is_starting:
            run.team.check_same_start(run.lineage, topic, source.run.iteration)
        rank = run.team.world_rank()
        states = _generators(restoration.saved, place, rank) if run.companions else {}

        def finish() -> None:
            for companion in run.companions.values():
                run.attachments.pop(GENERATORS, None)
                companion.set_generators(states)

        return finish

    with ExitStack() as files:
        source = run.team.together(lambda: files.enter_context(Source.open(place)))
        if len(set(run.team.each(lambda: source.files[0].checksum))) > 1:
            raise CheckpointError(f"the ranks were given different checkpoints; here, {place}.")
        note_opened(place, source.files[0].checksum)
        restore(run, source, winner, prepare=prepare)
        warn_if_diverged(source, run)


def _generators(saved: SavedRun, place: Place, rank: int) -> Mapping[str, bytes]:
    """This rank's own, if it saved any. With another's, the two would draw the same dropout."""
    match saved.attachments.get(GENERATORS, {}):
        case dict(by_rank) if rank not in by_rank:
            return replicas.read_generators(place, saved.record, rank) or {}
        case dict(by_rank) if isinstance(states := by_rank[rank], dict):
            return states
    raise saved.source.invalid("its generators are not a map by rank and device")


def warn_if_diverged(source: Source, run: Run) -> None:
    names = health.hinted(source.run)
    if names is None:
        names = run.nonfinite_weights()
    if names:
        warn(
            f"{source.name} has NaN or infinite weights in {listed(names)}: that run had diverged."
        )


def restore(
    run: Run,
    source: Source,
    winner: Winner = None,
    kinds: Collection[str] = KINDS,
    prepare: Callable[[Restoration], Callable[[], None]] | None = None,
    awake: Collection[str] = (),
) -> None:
    """Only the arrays of some `kinds` may be in the source, as in a torch state dict.

    `prepare` checks what goes with them, and returns what puts that in. It needs the state of the
    parameters that are `awake`.
    """
    companions = run.companions if "params" in kinds else {}

    def check() -> tuple[Restoration, Callable[[], None] | None]:
        restoration = _checked(run, source, winner or run.default_winner, kinds, awake)
        return restoration, prepare and prepare(restoration)

    def carry_out() -> None:
        run.team.meet("restore")
        run.torn_by = f"restoring {source.name}"  # until the run is reset
        run.team.together(lambda: restoration.carry_out(run))
        if finish is not None:
            finish()
        run.weights_changed()
        for name, companion in companions.items():
            companion.restore(run.attachments.pop(name, None))

    with run.turns.lock:
        run.check_training("restore")
        run.team.together(run.sync)
        restoration, finish = run.team.together(check)
        run.change("restore", carry_out)


def load_run(source: Source, mmap: bool = False) -> Run:
    saved = SavedRun(source)
    if saved.checksums:
        raise CheckpointError(
            f"{source.name} was saved with frozen=False, so it lacks {len(saved.checksums)} weights, "
            f"such as {next(iter(saved.checksums))!r}. Restore it onto the model that has them."
        )
    source.verify()
    if mmap and len(source.files) > 1:
        raise CheckpointError(
            f"{source.name} is sharded, so it cannot be mapped. Load it without mmap."
        )
    names = [name for name in source.run.sizes() if name in source.buffers]
    mapped = {name: source.files[0].mapped(name) for name in names} if mmap else {}
    buffers = Buffers(saved.catalog, saved.shelves.dtypes, mapped)
    buffers.given = set()  # a map of the file is the run's own, not the caller's
    transfers = [Transfer(name, 0, buffers.flat[name]) for name in names if not mmap]
    sources = {name: name for name in saved.catalog}
    Restoration(saved, buffers, sources, transfers).carry_out(run := Run(buffers))
    return run


def load_to_convert(source: Source) -> Run:
    """It may lack its frozen weights, whose memory is then never written."""
    if all(x.checksum is None for x in source.run.parameters.values()):
        return load_run(source)
    source.verify()
    saved = SavedRun(source)
    buffers, sources = Buffers(saved.catalog, saved.shelves.dtypes), {x: x for x in saved.catalog}
    transfers = list(_transfers(buffers, saved, sources, KINDS, ()))
    Restoration(saved, buffers, sources, transfers).carry_out(run := Run(buffers))
    run.absent = saved.checksums
    return run


def _checked(
    run: Run, source: Source, winner: Winner, kinds: Collection[str], awake: Collection[str]
) -> Restoration:
    if winner not in (None, "current", "saved"):
        raise ConfigError(f'restore: expected config="current" or "saved", got {brief(winner)}.')
    saved = SavedRun(source)
    names = fitting.saved_names(run, saved)
    faults = list(fitting.model_faults(run, saved, names, dtypes=bool(kinds)))
    advice = "To carry its state into a changed model, use updaters.load(path).rebuild(params)."
    for name, companion in run.companions.items():
        faults += companion.check(saved.attachments.get(name)) if "params" in kinds else []
        advice = companion.advice
    if faults:
        raise CheckpointError(
            f"{source.name} does not fit this model, so nothing was restored:{bullets(faults)}\n{advice}"
        )
    config = run.catalog.config
    if saved.catalog.config != config or own_types(saved.catalog.config) != own_types(config):
        if winner is None:
            raise fitting.config_error(run, saved)
        config = saved.catalog.config if winner == "saved" else config
    elif winner != "current" and narrows_starts(saved.catalog) != narrows_starts(run.catalog):
        config = saved.catalog.config  # an earlier release's run goes on as it did
    # A tied parameter may have been saved under another of its names.
    sources = {name: saved.catalog[names[name]].name for name in run.catalog}
    dormant = {
        name for name in run.catalog.dormant if name not in awake and saved.is_unused(sources[name])
    }
    buffers = run.buffers
    if config is not run.catalog.config or dormant != run.catalog.dormant:
        dormant |= {name for name, dtype in buffers.dtypes.items() if not is_float(dtype)}
        # The saved config's patterns may go by names that a wrapper gave.
        ours = {then: now for now, then in names.items()}
        aliases = {x: ours[saved.catalog[x].name] for x in (*ours, *saved.catalog.aliases)}
        aliases = {x: name for x, name in aliases.items() if x not in run.catalog}
        buffers = _relaid(run, Catalog.like(run.catalog, config, dormant, aliases))
    fitting.check_state_fits(buffers, saved, sources)
    conversions = list(_conversions(buffers, saved, sources)) if "state" in kinds else []
    transfers = list(_transfers(buffers, saved, sources, kinds, conversions))
    # A rank reads only its share; between them the ranks check it all.
    source.verify(
        transfers if (run.team.size > 1 or not source.files) and not conversions else None
    )
    return Restoration(saved, buffers, sources, transfers, conversions)


def _relaid(run: Run, catalog: Catalog) -> Buffers:
    """Buffers for another config, in the same memory wherever that still fits."""
    old = run.buffers
    before, after = old.shelves.sizes, Shelves(catalog, old.dtypes).sizes
    # Ranks' shares may move.
    fits = [
        x
        for x in after
        if before.get(x) == after[x] and (run.team.size == 1 or kind_of(x) == "params")
    ]
    if "state" in old.given and "state" not in fits:
        raise CheckpointError(
            f"the saved config needs {after['state'][1]} {after['state'][0]} state values, which do "
            "not fit the buffer that you gave. Lay the optimizer out with the saved config."
        )
    return rearranging.relaid(run, catalog, old.dtypes, old.borrowed, fits)


def _conversions(
    buffers: Buffers, saved: SavedRun, sources: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    for name, entry in buffers.catalog.items():
        before = saved.catalog[sources[name]]
        for slot in (
            x for x in entry.slots if x in before.slots and buffers.parts[name].slots[x].size
        ):
            here, there = entry.slots[slot], before.slots[slot]
            dtypes = {
                x.sizes[x.spots[y]["state"].buffer][0]
                for x, y in ((buffers.shelves, name), (saved.shelves, before.name))
            }
            if (
                len(dtypes) > 1
                or here.encoding != there.encoding
                or (here.encoding and here.geometry != there.geometry)
            ):
                yield name, slot


def _transfers(
    buffers: Buffers,
    saved: SavedRun,
    sources: Mapping[str, str],
    kinds: Collection[str],
    conversions: Iterable[tuple[str, str]],
) -> Iterator[Transfer]:
    converted = set(conversions)
    for name, entry in buffers.catalog.items():
        before, part = saved.catalog[sources[name]], buffers.parts[name]
        spots = saved.shelves.spots[before.name]
        for kind, slot, _, flat in buffers.arrays(name):
            if (
                kind not in kinds
                or (name, slot) in converted
                or kind not in spots
                or spots[kind].buffer not in saved.source.buffers
            ):
                continue
            (buffer, start), here, there = spots[kind], entry.geometry, before.geometry
            if slot is not None:
                start += before.stored(slot, part.piece).start
                here, there = entry.slots[slot].geometry, before.slots[slot].geometry
            if kind == "params":
                start, flat = start + part.held_from, part.held
            elif slot is None:
                start += part.piece.start
            yield Transfer(buffer, start, _in_saved_order(name, flat, here, there))


def _in_saved_order(name: str, flat: Array, here: Geometry, there: Geometry) -> Array:
    if here.axes == there.axes or not flat.size:
        return flat
    if flat.size < here.size:
        raise CheckpointError(
            f"{name!r} was saved with its axes in the order {there.axes}, and a share of it "
            f"cannot be read in the order {here.axes}. Give it the saved order."
        )
    return here.view(flat).transpose(there.axes)
