"""Fills a run from a saved one, by name. Everything is checked before anything is written."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace

from updaters.arrays import is_float
from updaters.checkpoint import health, replicas
from updaters.checkpoint.directory import note_opened
from updaters.checkpoint.source import Source
from updaters.checkpoint.storage import Place
from updaters.checkpoint.streams import Stream
from updaters.checkpoint.upgrade import with_first_axis
from updaters.errors import CheckpointError, ConfigError, LayoutError, brief, bullets, listed, warn
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.training import fit
from updaters.training.attachment import BUFFERS, GENERATORS
from updaters.training.outline import outline_of
from updaters.training.read_manifest import snapshot_of
from updaters.training.run import Run, Winner
from updaters.training.transfer import Change, Snapshot, same_names, transfer

# Checks what a caller restores beside the run. It returns a function that restores that after the commit.
Prepare = Callable[[Change], Callable[[], None]]


def restore_file(run: Run, place: Place, winner: Winner, topic: str | None) -> None:
    """Restore a run from the checkpoint at `place`.

    Replicas that start from the same `topic`, a path or a directory, must get the same iteration.
    """
    model, team = run.model, run.team

    def prepare(change: Change) -> Callable[[], None]:
        if topic is not None and run.is_starting:
            team.check_same_start(run.lineage, topic, source.run.iteration)
        states = _generators(source, place, team.world_rank()) if model else {}

        def finish() -> None:
            if model is not None:
                run.attachments.pop(GENERATORS, None)
                model.set_generators(states)
                plain = run.attachments.pop(BUFFERS, None)
                model.restore(run, run.attachments.pop(model.key, plain))

        return finish

    with ExitStack() as files:
        source = team.together(lambda: files.enter_context(Source.open(place)))
        if len(set(team.each(lambda: source.files[0].checksum))) > 1:
            raise CheckpointError(f"the ranks were given different checkpoints; here, {place}.")
        note_opened(place, source.files[0].checksum)
        restore(run, lambda: snapshot_of(source, run.layout), winner, prepare)
        warn_if_diverged(source, run)


def _generators(source: Source, place: Place, rank: int) -> Mapping[str, bytes]:
    """This rank's saved random generators, if any. Another rank's would repeat that one's dropout."""
    match source.decoded(source.run.attachments.get(GENERATORS, {})):
        case dict(by_rank) if rank not in by_rank:
            if isinstance(place, Stream):
                return {}
            return replicas.read_generators(place, source.run, rank) or {}
        case dict(by_rank) if isinstance(states := by_rank[rank], dict):
            return states
    raise source.invalid("its generators are not a map by rank and device")


def warn_if_diverged(source: Source, run: Run) -> None:
    names = health.hinted(source.run)
    if names := run.nonfinite_weights() if names is None else names:
        warn(
            f"{source.name} has NaN or infinite weights in {listed(names)}: that run had diverged."
        )


def restore(
    run: Run,
    open_snapshot: Callable[[], Snapshot],
    winner: Winner,
    prepare: Prepare,
    used: Collection[str] | None = None,
) -> None:
    """Restore a run from a snapshot, if all ranks find that it fits.

    `used` is given for a torch state dict, which has no weights. It names the parameters with state.
    """
    if winner not in (None, "current", "saved"):
        raise ConfigError(f'restore: expected config="current" or "saved", got {brief(winner)}.')

    def check() -> tuple[Snapshot, dict[str, str], Change, Callable[[], None]]:
        sources, change = _checked(
            run, saved := open_snapshot(), winner or run.default_winner, used
        )
        return saved, sources, change, prepare(change)

    def work() -> None:
        run.team.together(run.pull)
        saved, sources, change, finish = run.team.together(check)
        with run.changing("restore", exclusive=True):
            _commit(run, change, saved, sources)
            run.push()
            finish()

    run.check_training("restore")
    run.reading(work)


def _commit(run: Run, change: Change, saved: Snapshot, sources: Mapping[str, str]) -> None:
    run.commit(change, saved)
    if (source := saved.source) is None:
        return
    record, files = source.run, source.files
    run.lineage.resumed(record.iteration, record.lineage, files[0].checksum if files else None)
    # A restarted program has a file's weights only from that file.
    changed = record.parameters.keys() - saved.absent if files else set(record.changed)
    for name, old in sources.items():
        if old in changed:
            run.base.changed.add(name)
        if old in saved.absent:
            run.base.checksums[name] = saved.absent[old]


def load_run(source: Source, mmap: bool = False, may_lack_weights: bool = False) -> Run:
    """A new run from the file alone. One that lacks its frozen weights can only be converted."""
    saved = snapshot_of(source)
    if saved.absent and not may_lack_weights:
        raise CheckpointError(
            f"{source.name} was saved with frozen=False, so it lacks {len(saved.absent)} weights, "
            f"such as {next(iter(saved.absent))!r}. Restore it onto the model that has them."
        )
    source.verify()
    if mmap and len(source.files) > 1:
        raise CheckpointError(
            f"{source.name} is sharded, so it cannot be mapped. Load it without mmap."
        )
    buffers = source.run.sizes().keys() & source.buffers.keys() if mmap else ()
    memory = Memory(saved.layout, mapped={x: source.files[0].mapped(x) for x in buffers})
    if mmap:
        saved = replace(saved, read=lambda before, after, in_place: in_place)
    run, sources = Run(memory), same_names(saved.layout)
    _commit(run, transfer(saved, memory, sources, resumes=True), saved, sources)
    run.set_absent(saved.absent)
    return run


def _checked(
    run: Run, saved: Snapshot, winner: Winner, used: Collection[str] | None
) -> tuple[dict[str, str], Change]:
    """Check that a snapshot fits. Returns each parameter's name in it, and the change to commit."""
    names, model = fit.saved_names(run, saved.layout), run.model
    faults = [*fit.model_faults(run, saved, names, dtypes=used is None)]
    if model is not None and used is None:
        faults += model.check(saved.attachments.get(model.key, saved.attachments.get(BUFFERS)))
    if faults:
        advice = "To carry its state into a changed model, use updaters.load(path).rebuild(params)."
        raise CheckpointError(
            f"{saved.name} does not fit this model, so nothing was restored:{bullets(faults)}\n"
            + (model.advice if model else advice)
        )
    # A tied parameter may have been saved under another of its names.
    sources = {name: saved.layout[names[name]].name for name in run.layout}
    layout, memory = _layout_for(run, saved, winner, names, used or ()), run.memory
    if layout is not saved.layout:
        fit.check_state_fits(layout, saved, sources)
    if layout is not run.layout:
        try:
            memory = memory.following(layout, run.team.pieces(layout))
        except LayoutError:
            raise CheckpointError(
                f"the saved config needs {layout.state_size} {layout.state_dtype} state values, which "
                "do not fit the buffer that you gave. Lay the optimizer out with the saved config."
            ) from None
    change = transfer(saved, memory, sources, resumes=True)
    if saved.source is not None:  # a rank reads only its share; between them the ranks check it all
        saved.source.verify(
            change.ranges() if run.team.size > 1 or not saved.source.files else None
        )
    return sources, change


def _layout_for(
    run: Run, saved: Snapshot, winner: Winner, names: Mapping[str, str], used: Collection[str]
) -> Layout:
    """The run's layout under the config that wins, with state for all that the snapshot has stepped."""
    ours, theirs, config = run.layout, saved.layout, run.layout.config
    here, there = outline_of(ours), outline_of(theirs, saved.absent)
    is_earlier = next(iter(theirs.values())).structure.role is None
    if (
        is_earlier
        and here.config != there.config == with_first_axis(here.config)
        and winner != "current"
    ):
        config = theirs.config
    elif (here.config, here.own_types) != (there.config, there.own_types):
        if winner is None and not fit.differ_by_param_groups(here, there):
            raise fit.config_error(run, saved)
        config = config if winner == "current" else theirs.config
    elif winner != "current" and here.narrow_starts != there.narrow_starts:
        config = theirs.config  # an earlier release's run goes on as it did
    roles = None
    if (
        winner != "current"
        and theirs is not ours
        and (config is not ours.config or fit.reads_otherwise(ours, saved, names, winner))
    ):
        roles = {name: theirs[names[name]] for name in ours}
    waiting = saved.progress.accumulation

    def is_unused(name: str) -> bool:
        before = theirs[names[name]]
        has_sums = waiting.dense[before.number] or before.number in waiting.rows
        return not (name in used or has_sums or any(saved.progress.history(before.name).counts))

    unallocated = set(filter(is_unused, ours.unallocated))
    if config is ours.config and unallocated == ours.unallocated and roles is None:
        return ours
    unallocated |= {name for name, x in ours.items() if not is_float(x.dtype)}
    # The saved config's patterns may go by names that a wrapper gave.
    now = {then: name for name, then in names.items()}
    aliases = {x: now[theirs[x].name] for x in (*now, *theirs.aliases) if x not in ours}
    return ours.changed(config, unallocated, aliases, roles)
