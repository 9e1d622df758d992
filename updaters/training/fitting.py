"""Whether a saved run fits a live one, and if not, all the reasons why."""

from collections.abc import Iterator, Mapping

from updaters.checkpoint.upgrade import unboxed_names
from updaters.config.base import differences
from updaters.config.slots import shares_state
from updaters.errors import CheckpointError, brief, bullets
from updaters.state.buffers import Buffers
from updaters.state.catalog import Catalog
from updaters.training.run import Run
from updaters.training.saved import SavedRun
from updaters.training.snapshots import weights_checksum


def saved_names(run: Run, saved: SavedRun) -> dict[str, str]:
    """For each of the run's names, tied ones included, what the checkpoint calls it, if anything."""
    here, there = ([*x, *x.tied] for x in (run.catalog, saved.catalog))
    known = set(there)
    names = {name: name for name in here if name in known}
    boxed = {old: name for name, old in unboxed_names(there).items() if name in run.catalog}
    for old, name in (run.catalog.aliases | boxed).items():
        if name not in names and old in known and old not in names:
            names[name] = old
    for companion in run.companions.values():
        used = set(names.values())
        others = {companion.same_name(name): name for name in there if name not in used}
        for name in here:
            if name not in names and companion.same_name(name) in others:
                names[name] = others.pop(companion.same_name(name))
    return names


def model_faults(
    run: Run, saved: SavedRun, names: Mapping[str, str], dtypes: bool
) -> Iterator[str]:
    here, there = _name_sets(run.catalog), _name_sets(saved.catalog)
    mismatched: dict[str, None] = {}
    for name, tied in here.items():
        if name not in names:
            yield f"{name!r} is missing from the checkpoint"
            continue
        entry, before = run.catalog[name], saved.catalog[names[name]]
        now, then = run.buffers.dtypes[entry.name], saved.shelves.dtypes[before.name]
        if entry.shape != before.shape:
            yield f"{name!r} has the shape {entry.shape}, but was saved as {before.shape}"
        elif {names.get(x) for x in tied} != there[names[name]]:
            yield f"{name!r} is tied as {sorted(tied)}, but was saved as {sorted(there[names[name]])}"
        elif dtypes and now != then:
            whose = (
                "the parameters' dtype"
                if run.buffers.shelves.is_plain and saved.shelves.is_plain
                else f"the dtype of {name!r}"
            )
            mismatched[f"{whose} is {now}, but was saved as {then}"] = None
        elif (
            before.name in saved.checksums
            and weights_checksum(run, entry.name) != saved.checksums[before.name]
        ):
            yield f"{name!r} was left out of the checkpoint, and the model's is not the one it was saved with"
    used = set(names.values())
    yield from (
        f"{name!r} is unexpected: only the checkpoint has it" for name in there if name not in used
    )
    yield from mismatched


def _name_sets(catalog: Catalog) -> dict[str, set[str]]:
    """For each name, all the names of its parameter."""
    sets = {name: {name} for name in catalog}
    for alias, first in catalog.tied.items():
        sets[alias] = sets[first]
        sets[first].add(alias)
    return sets


def config_error(run: Run, saved: SavedRun) -> CheckpointError:
    changed = differences(saved.catalog.config.to_dict(), run.catalog.config.to_dict())
    lines = [f"{path}: saved {brief(then)}, now {brief(now)}" for path, then, now in changed]
    lines = lines or ["a type is the user's own in one, and the library's in the other"]
    return CheckpointError(
        f"{saved.source.name} was saved under another config, so nothing was restored:{bullets(lines)}\n"
        'Pass config="current" to go on under the new one with the saved state, or config="saved".'
        + " If a trainer makes this call, give that to the optimizer as on_config_change."
        * bool(run.companions)
    )


def check_state_fits(buffers: Buffers, saved: SavedRun, sources: Mapping[str, str]) -> None:
    """Whether the saved state means the same under the current config."""
    faults: dict[str, None] = {}
    for name, entry in buffers.catalog.items():
        before = saved.catalog[sources[name]]
        if entry.frozen != before.frozen and not (entry.idle and before.idle):
            faults[f"{name!r} is {'frozen' if entry.frozen else 'no longer frozen'}"] = None
        elif entry.idle or before.idle:
            continue
        elif not shares_state(entry.updater, before.updater, entry.shape):
            faults[
                f"{name!r} has {before.updater.type}'s state {list(before.slots)}, and now needs "
                f"{entry.updater.type}'s {list(entry.slots)}"
            ] = None
    if saved.record.accumulation.calls >= buffers.catalog.config.accumulate:
        faults[f"{saved.record.accumulation.calls} gradients are waiting to be applied"] = None
    if saved.catalog.config.ema is not None and buffers.catalog.config.ema is None:
        faults[
            'it has a moving average, and the config has no "ema" (rebuild takes drop=["ema"])'
        ] = None
    plateau = saved.tuning.plateau
    if plateau and plateau.learning_rate != 1 and buffers.catalog.config.plateau is None:
        faults[
            'its plateau has cut the rate, and the config has none (rebuild takes drop=["plateau"])'
        ] = None
    if faults:
        raise CheckpointError(
            f"the state in {saved.source.name} does not fit the current config:{bullets(list(faults))}\n"
            "To keep what can be kept, restore it under the saved config, and call rebuild with config=."
        )
    if saved.catalog.config != buffers.catalog.config:
        carried = saved.tuning.carried_to(buffers.catalog, sources)
        saved.tuning.warn_of_jump(carried, sources, saved.record.iteration, saved.record.epoch)
