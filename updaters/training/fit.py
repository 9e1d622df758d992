"""Whether a saved run fits a live one, and if not, all the reasons why."""

from collections.abc import Iterator, Mapping

from updaters.checkpoint.upgrade import unboxed_names
from updaters.config.base import differences
from updaters.errors import CheckpointError, brief, bullets
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.training.outline import Outline
from updaters.training.run import Run, Winner
from updaters.training.save import weights_checksum
from updaters.training.transfer import Snapshot, keeps_state, same_names


def saved_names(run: Run, saved: Layout) -> dict[str, str]:
    """Map the run's names, tied ones included, to the checkpoint's. Those that it lacks are left out."""
    here, there = [*run.layout, *run.layout.tied], same_names([*saved, *saved.tied])
    names = {name: name for name in here if name in there}
    if len(names) == len(here):
        return names
    boxed = {old: name for name, old in unboxed_names(there).items() if name in run.layout}
    for old, name in (run.layout.aliases | boxed).items():
        if name not in names and old in there and old not in names:
            names[name] = old
    if (model := run.model) is not None:
        used = set(names.values())
        others = {model.same_name(name): name for name in there if name not in used}
        for name in here:
            if name not in names and model.same_name(name) in others:
                names[name] = others.pop(model.same_name(name))
    return names


def model_faults(
    run: Run, saved: Snapshot, names: Mapping[str, str], dtypes: bool
) -> Iterator[str]:
    """Each way in which the saved parameters differ from the run's, as a line for an error."""
    if saved.layout is run.layout and not saved.absent:
        return
    here, there = _name_sets(run.layout), _name_sets(saved.layout)
    mismatched: dict[str, None] = {}
    for name, tied in here.items():
        if name not in names:
            yield f"{name!r} is missing from the checkpoint"
            continue
        now, then = run.layout[name], saved.layout[names[name]]
        if now.shape != then.shape:
            yield f"{name!r} has the shape {now.shape}, but was saved as {then.shape}"
        elif {names.get(x) for x in tied} != there[names[name]]:
            yield f"{name!r} is tied as {sorted(tied)}, but was saved as {sorted(there[names[name]])}"
        elif dtypes and now.dtype != then.dtype:
            is_mixed = run.layout.dtype is None or saved.layout.dtype is None
            whose = f"the dtype of {name!r}" if is_mixed else "the parameters' dtype"
            mismatched[f"{whose} is {now.dtype}, but was saved as {then.dtype}"] = None
        elif (
            then.name in saved.absent and weights_checksum(run, now.name) != saved.absent[then.name]
        ):
            yield f"{name!r} was left out of the checkpoint, and the model's is not the one it was saved with"
    used = set(names.values())
    yield from (
        f"{name!r} is unexpected: only the checkpoint has it" for name in there if name not in used
    )
    yield from mismatched


def _name_sets(layout: Layout) -> dict[str, set[str]]:
    """For each name, all the names of its parameter."""
    sets = {name: {name} for name in layout}
    for alias, first in layout.tied.items():
        sets[alias] = sets[first]
        sets[first].add(alias)
    return sets


def config_error(run: Run, saved: Snapshot) -> CheckpointError:
    changed = differences(saved.layout.config.to_dict(), run.layout.config.to_dict())
    lines = [f"{path}: saved {brief(then)}, now {brief(now)}" for path, then, now in changed]
    lines = lines or ["a type is the user's own in one, and the library's in the other"]
    return CheckpointError(
        f"{saved.name} was saved under another config, so nothing was restored:{bullets(lines)}\n"
        'Pass config="current" to go on under the new one with the saved state, or config="saved".'
        + " If a trainer makes this call, give that to the optimizer as on_config_change."
        * bool(run.model)
    )


def reads_otherwise(
    layout: Layout, saved: Snapshot, names: Mapping[str, str], winner: Winner
) -> bool:
    """Whether changed roles or axes give some parameter other settings than it was saved with.

    The run then goes on with the saved roles. If the user has stated the new role, that raises unless
    there is a `winner`.
    """
    pairs = ((x, saved.layout[names[name]]) for name, x in layout.items())
    changed = [
        (x, y)
        for x, y in pairs
        if (x.settings.kind, x.settings.axes) != (y.settings.kind, y.settings.axes)
    ]
    if winner is None and (stated := [(x, y) for x, y in changed if x.structure.is_stated]):
        lines = [f"{x.name!r}: saved {y.role!r}, now {x.role!r}" for x, y in stated]
        raise CheckpointError(
            f"{saved.name} was saved with other roles, so nothing was restored:{bullets(lines)}\n"
            'Pass config="current" to go on with the new ones, or config="saved".'
        )
    return bool(changed)


def check_state_fits(layout: Layout, saved: Snapshot, sources: Mapping[str, str]) -> None:
    """Raise unless the saved state means the same under the current config."""
    faults, config, progress = [], layout.config, saved.progress
    for name, now in layout.items():
        then = saved.layout[sources[name]]
        if now.frozen != then.frozen and not (now.idle and then.idle):
            faults.append(f"{name!r} is {'frozen' if now.frozen else 'no longer frozen'}")
        elif not (
            now.idle
            or then.idle
            or (keeps_state(then, now) and _slot_shapes(then) == _slot_shapes(now))
        ):
            faults.append(
                f"{name!r} has {then.updater.type}'s state {list(then.slots)}, and now needs "
                f"{now.updater.type}'s {list(now.slots)}"
            )
    if progress.accumulation.calls >= config.accumulate:
        faults.append(f"{progress.accumulation.calls} gradients are waiting to be applied")
    if saved.layout.config.ema is not None and config.ema is None:
        faults.append(
            'it has a moving average, and the config has no "ema" (rebuild takes drop=["ema"])'
        )
    plateau = progress.hyperparameters.plateau
    if plateau and plateau.learning_rate != 1 and config.plateau is None:
        faults.append(
            'its plateau has cut the rate, and the config has none (rebuild takes drop=["plateau"])'
        )
    if faults:
        raise CheckpointError(
            f"the state in {saved.name} does not fit the current config:{bullets(faults)}\n"
            "To keep what can be kept, restore it under the saved config, and call rebuild with config=."
        )
    if saved.layout.config != config:
        carried = progress.hyperparameters.carried_to(layout, sources)
        progress.hyperparameters.warn_of_jump(
            carried, sources, progress.iteration.item(), progress.epoch
        )


def _slot_shapes(parameter: Parameter) -> object:
    return {name: slot.geometry.shape for name, slot in parameter.slot_specs.items()}


def differ_by_param_groups(here: Outline, there: Outline) -> bool:
    """Whether two configs differ only by torch's param groups. As in torch, the saved ones then win."""
    first, second = (
        {**x.config, "groups": [y for y in x.config["groups"] if "param_group" not in y]}
        for x in (here, there)
    )
    return first == second and here.own_types == there.own_types
