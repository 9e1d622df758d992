"""Loads a state dict: one of ours, the first release's, or that of torch's own optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from updaters.config.fields import to_number
from updaters.errors import CheckpointError, ConfigError, LayoutError, brief, listed, warn
from updaters.interop.torch import amendments, bitsandbytes, record, twins
from updaters.interop.torch.adapter import Adapter
from updaters.interop.torch.arrays import local_of
from updaters.interop.torch.names import plain_name
from updaters.interop.torch.param_group import check_given, plain
from updaters.interop.torch.state_dict import TRAINING_WEIGHTS, share_of
from updaters.interop.torch.state_tensors import (
    CODES,
    PER_WEIGHT_KEYS,
    TensorReader,
    clock_in,
    state_keys,
    torch_keys,
)
from updaters.interop.torch.twins import RECORD
from updaters.state.layout import Layout
from updaters.state.parameter import Parameter
from updaters.training.outline import is_own_config
from updaters.training.read_manifest import snapshot_of
from updaters.training.restore import restore
from updaters.training.run import Run, Winner
from updaters.training.transfer import Change, Parts, Snapshot, same_names

_PER_WEIGHT, _SUMS = {*PER_WEIGHT_KEYS.values()}, PER_WEIGHT_KEYS["accumulator"]


def load(adapter: Adapter, run: Run, state_dict: Mapping[str, Any], winner: Winner) -> None:
    match state_dict:
        case {"updaters": saved, "param_groups": [*groups]}:
            _load_first_form(adapter, run, saved, groups, winner)
        case {"state": Mapping() as state, "param_groups": [_, *_] as groups} if all(
            isinstance(x, Mapping) and isinstance(x.get("params"), list) for x in groups
        ):
            # Earlier state dicts that share the run's memory get copies, but the one being loaded needs none.
            owns = [own for own in state.values() if adapter.shared and isinstance(own, Mapping)]
            given = {id(local_of(x)) for own in owns for x in own.values()}
            spared = [x for x in adapter.shared if id(x()) in given]
            evaluation = run.training_weights
            adapter.shared[:] = [x for x in adapter.shared if id(x()) not in given]
            try:
                run.team.together(run.pull)
                loader = run.team.together(lambda: _Loader(adapter, run, state, groups, winner))
                if adapter.in_eval:  # the model's weights are the caller's to load
                    run.set_training_weights(None)
                restore(run, loader.snapshot, winner, loader.prepare, loader.used)
            except BaseException:
                run.set_training_weights(evaluation)
                raise
            finally:
                adapter.shared.extend(spared)
        case _:
            raise CheckpointError(
                f'expected an optimizer\'s state dict, with "state" and "param_groups", '
                f"got {brief(state_dict)}."
            )


def _load_first_form(adapter: Adapter, run: Run, saved: Any, groups: Any, winner: Winner) -> None:
    """Load a state dict that the first release wrote."""
    source = record.first_form(saved)
    whole = snapshot_of(source, run.layout)

    def read(before: Parameter, after: Parameter, wanted: Parts) -> Parts:
        assert whole.read is not None
        return whole.read(before, after, {key: x for key, x in wanted.items() if key != "params"})

    def finish() -> None:
        adapter.resume_groups(
            run, None, groups if is_own_config(run.layout, source.run.config) else []
        )

    restore(run, lambda: replace(whole, read=read), winner, lambda change: finish, ())


class _Saved(NamedTuple):
    """What a state dict has for one parameter."""

    state: Mapping[str, Any]
    group: int
    steps: int


class _Loader:
    """Reads a state dict in torch's form. Ours has a `Record` of the run in it, and torch's has none."""

    def __init__(
        self, adapter: Adapter, run: Run, state: Mapping[Any, Any], groups: Any, winner: Winner
    ) -> None:
        state, groups = bitsandbytes.decoded(state, groups)
        self._adapter, self._run, self._groups, self._winner = adapter, run, groups, winner
        text = next((values[RECORD] for values in groups if values.get(RECORD)), None)
        self._record = None if text is None else record.unpacked(text)
        if self._record and self._record.share not in ([], share_of(run)):
            rank, ranks = self._record.share
            raise CheckpointError(
                f"the state_dict holds another rank's share: that of rank {rank} of {ranks}. "
                "To change the number of ranks, use save and restore."
            )
        keys = [(key, number) for number, values in enumerate(groups) for key in values["params"]]
        self._saved: dict[str, _Saved] = {}
        for name, (key, number) in zip(self._names([key for key, _ in keys]), keys, strict=True):
            own = state.get(key) or {}
            self._saved[name] = _Saved(own, number, _count(own, groups[number]))
        # set_state_dict can piece a stage's dict together from those of other stages.
        self._is_pieced = bool(
            self._record
            and all(isinstance(key, str) for key, _ in keys)
            and self._saved.keys() != {*self._record.names}
            and self._saved.keys() & self._record.names
            and self._has_config_of(run.layout)
        )
        ids = {key for key, _ in keys}
        self._loose = {key: x for key, x in state.items() if key not in ids}
        self.used = {name for name, saved in self._saved.items() if saved.steps}

    def _names(self, keys: list[Any]) -> list[str]:
        """Our name for each saved parameter."""
        adapter, groups, layout = self._adapter, self._groups, self._run.layout
        is_as_recorded = self._record is not None and keys == list(range(len(self._record.names)))
        if is_as_recorded and self._record and layout.parameters.keys() >= {*self._record.names}:
            return self._record.names
        ours = {plain_name(x): layout[x].name for x in (*layout.tied, *layout)}
        if is_as_recorded and self._record:  # a name that is not ours is the restore's to report
            return [
                x if x in layout.parameters else ours.get(plain_name(x), x)
                for x in self._record.names
            ]
        theirs = [name for values in groups for name in values.get("param_names", ())]
        # set_state_dict gives names of its own as keys, and has put them in our order.
        by_name = len(theirs) == len(keys) and all(isinstance(key, int) for key in keys)
        if by_name and all(plain_name(name) in ours for name in theirs):
            return [ours[plain_name(name)] for name in theirs]
        live = [values["params"] for values in adapter.groups.dicts]
        for option in (live, adapter.groups.given):
            for tensors in (option, [[x for x in xs if x.requires_grad] for xs in option]):
                if [*map(len, tensors)] == [len(values["params"]) for values in groups]:
                    return [adapter.tensors.names[x] for xs in tensors for x in xs]
        raise CheckpointError(
            f"the state_dict has groups of {[len(values['params']) for values in groups]} parameters "
            f"without our names, and this optimizer has {[*map(len, live)]}. Give it the same groups, "
            "or load it into the torch optimizer that wrote it, and pass that to from_torch."
        )

    def snapshot(self) -> Snapshot:
        run = self._run
        found = None if self._record is None else snapshot_of(self._record.source, run.layout)
        if found is None:  # the rest stays as it is
            layout = self._amended_layout()
            progress = run.progress.carried_to(layout, same_names(layout), (), {}, True)
            progress.accumulation.reset()
            found = Snapshot(record.NAME, layout, progress, None, run.extra, run.attachments)
        elif self._is_pieced and not found.progress.accumulation.calls:
            shared = [name for name in run.layout if name in found.layout.parameters]
            progress = found.progress.carried_to(run.layout, same_names(shared), shared, {}, True)
            found = Snapshot(
                record.NAME, run.layout, progress, None, found.extra, found.attachments
            )
        self._has_sums = bool(found.progress.accumulation.calls)
        reader = TensorReader(run, self._adapter.tensors, self._arrays)

        def read(before: Parameter, after: Parameter, wanted: Parts) -> Parts:
            try:
                return reader(before, after, wanted)
            except LayoutError as error:
                raise _unfit(error) from None

        return replace(found, read=read if any(x.state for x in self._saved.values()) else None)

    def _amended_layout(self) -> Layout:
        """The layout that the saved groups' keys ask for. As in torch they win, even if state must change."""
        layout = self._run.layout
        while self._winner != "current":
            members: dict[tuple[int, int], list[str]] = {}
            for name, saved in self._saved.items():
                members.setdefault((saved.group, id(layout[name].settings)), []).append(name)
            wanted = (
                amendments.wanted(layout.config, x, x.settings, names, self._groups[number])
                for (number, _), names in members.items()
                for x in [layout[names[0]]]
            )
            if not (groups := [x for x in wanted if x is not None]):
                break
            layout = layout.changed(amendments.amended(layout.config, groups))
        return layout

    def _arrays(self, parameter: Parameter) -> dict[str, Any]:
        """A parameter's saved arrays by torch's keys, with None for each that starts afresh."""
        state = saved.state if (saved := self._saved.get(parameter.name)) else {}
        slots = [key for key in torch_keys(parameter).values() if key not in _PER_WEIGHT]
        values = dict.fromkeys([*slots, PER_WEIGHT_KEYS["average"], _SUMS]) | dict(state)
        if not self._has_sums:
            values[_SUMS] = None
        is_right = bool(slots) or self._record is not None
        for key in slots:
            is_right &= _is_floats(values[key]) or key + CODES in state
        if not is_right:
            others = {key for key, x in state.items() if _holds_arrays(x)}
            missing = [key for key in slots if values[key] is None and key + CODES not in state]
            if (
                any(
                    isinstance(values[key], Tensor) and not _is_floats(values[key]) for key in slots
                )
                or (missing and (others or state.get("step")))
                or (not slots and others - _PER_WEIGHT)
            ):
                raise CheckpointError(
                    f"the state_dict has {listed(state)} for {parameter.name!r}, but its "
                    f"{parameter.updater.type} keeps {listed(slots) or 'nothing'}. Load it into the "
                    "torch optimizer that wrote it, and pass that to from_torch."
                )
        return values

    def prepare(self, change: Change) -> Callable[[], None]:
        """Check the step counts, scalars and groups, and write the first two into the new progress.

        Returns a function that finishes the load once the change is committed.
        """
        layout, progress, is_ours = change.memory.layout, change.progress, self._record is not None
        in_eval = self._record is not None and self._record.in_eval
        counts, training_weights, advance, checked = progress.counts.tolist(), {}, 0, set()
        try:
            for name, parameter in layout.parameters.items():
                if parameter.idle:
                    continue
                state, group, steps = self._saved.get(name, ({}, -1, 0))
                if group >= 0 and (group, id(parameter.settings)) not in checked:
                    checked.add((group, id(parameter.settings)))
                    self._check_rectified(parameter, self._groups[group])
                    check_given(layout.config, parameter, self._edits(group, layout))
                if in_eval and TRAINING_WEIGHTS in state:
                    view = self._adapter.tensors.by_name[name]
                    where = f"the training weights of {name!r}"
                    flat = view.flattened(state[TRAINING_WEIGHTS], where)
                    training_weights[name] = flat.astype(parameter.dtype)
                recorded = counts[progress.clocks[name].start]
                # torch may have gone on with a dict of ours, and left the record as it was.
                advance = max(advance, 0 if self._is_pieced else steps - recorded * is_ours)
                if is_ours and recorded > 2**24 and abs(steps / recorded - 1) < 2**-23:
                    steps = recorded  # float32 has rounded it
                if (scalars := parameter.settings.updater.scalars()) or steps != recorded:
                    numbers = {"step": steps, **{key: state.get(key) for key in scalars}}
                    progress.set_clock(name, clock_in(parameter, numbers))
        except (ConfigError, LayoutError) as error:
            raise _unfit(error) from None
        if in_eval and not training_weights:
            raise CheckpointError(
                "the state_dict was taken in eval mode, but lacks the training weights."
            )
        return lambda: self._finish(training_weights, progress.iteration.item() * is_ours + advance)

    def _check_rectified(self, parameter: Parameter, theirs: Mapping[str, Any]) -> None:
        """Raise if Adam's dict is loaded into RAdam, or the reverse. Only their groups' keys differ."""
        is_adam_or_nadam = "amsgrad" in theirs or "momentum_decay" in theirs
        is_radam = "decoupled_weight_decay" in theirs and not is_adam_or_nadam
        wants_radam = twins.twin_of(parameter.updater) is torch.optim.RAdam
        differs = "amsgrad" in theirs if wants_radam else is_radam
        if differs and self._record is None and self._winner != "current":
            raise ConfigError(
                f"it is {'RAdam' if is_radam else 'Adam'}'s, and {parameter.name!r} uses "
                f'{parameter.updater.type}. To change the rule and keep the moments, pass config="current".'
            )

    def _finish(self, training_weights: dict[str, Any], iteration: int) -> None:
        adapter, run = self._adapter, self._run
        if self._record is None:
            run.lineage.resumed(iteration, run.lineage.earlier, None)
        run.take_over(iteration)
        adapter.resume_eval(run, training_weights)
        notes, ours = {"": self._loose}, {}
        for name in self._saved.keys() & run.layout.parameters.keys():
            rule, own = run.layout.parameters[name].settings.updater, self._saved[name].state
            if id(rule) not in ours:
                ours[id(rule)] = {TRAINING_WEIGHTS, *state_keys(rule)}
            if not own.keys() <= ours[id(rule)]:
                notes[name] = {key: x for key, x in own.items() if key not in ours[id(rule)]}
        adapter.state.set_notes(adapter.tensors, notes)
        self._edit_groups()

    def _has_config_of(self, layout: Layout) -> bool:
        return self._record is None or is_own_config(layout, self._record.source.run.config)

    def _edits(self, number: int, layout: Layout) -> dict[str, Any]:
        """A saved group's hyperparameters that differ from the record's. As in torch, they win."""
        values, shown = self._groups[number], {}
        if self._winner == "current" and not (self._record and self._has_config_of(layout)):
            return {}
        if self._record and number < len(self._record.shown) and not self._is_pieced:
            shown = self._record.shown[number]
        edited = {
            x for x in twins.ALL_KEYS & values.keys() if plain(values[x]) != plain(shown.get(x))
        }
        if "decoupled_weight_decay" in edited:  # which means nothing without it
            edited |= {"weight_decay"} & values.keys()
        return {key: plain(values[key]) for key in edited}

    def _edit_groups(self) -> None:
        groups, layout, progress = self._adapter.groups, self._run.layout, self._run.progress
        members: list[list[str]] = [[] for _ in self._groups]
        for name, own in self._saved.items():
            members[own.group].append(name)
        pairs = groups.split_as(progress, self._adapter.tensors.names, members)
        same_config = self._has_config_of(layout)
        scheduled = {id(group.values) for group in groups.live if group.follows_config(progress)}
        for values, number in pairs:
            edits = self._edits(number, layout).items()
            values.update(
                {key: x for key, x in edits if key != "lr" or id(values) not in scheduled}
            )
            if same_config:
                values.update(groups.own_values(values, self._groups[number]))
        if self._record is not None:
            return
        numbers = {id(values): number for values, number in pairs}
        for group in groups.live if self._winner != "current" else ():
            if "betas" in (theirs := self._groups[numbers.get(id(group.values), 0)]):
                group.take_epsilon_mode(
                    progress, "corrected" if "weight_decay" in theirs else "raw"
                )
        lacking = (name for group in groups.live for name in group.names if name not in self._saved)
        if absent := [name for name in lacking if not layout[name].idle]:
            warn(f"the state_dict has nothing for {listed(absent)}, which start afresh.")


def _unfit(error: Exception) -> CheckpointError:
    return CheckpointError(f"the state_dict does not fit, so nothing was loaded: {error}")


def _count(state: Mapping[str, Any], group: Mapping[str, Any]) -> int:
    """The step count. torch's SGD and Muon keep none, and need only to know that they have begun."""
    try:
        if (step := state.get("step")) is None or isinstance(step, dict):  # {} is set_state_dict's
            tensors = [x for x in state.values() if isinstance(x, Tensor)]
            return int(any(not group.get("dampening") or x.any() for x in tensors))
        return int(to_number(step))
    except (ValueError, OverflowError, AttributeError):
        raise CheckpointError(
            f"the state_dict has no usable step count in {brief(state)}."
        ) from None


def _holds_arrays(value: Any) -> bool:
    """Whether a value holds an array at any depth. bitsandbytes nests its moments in a dict."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_arrays, value.values() if isinstance(value, Mapping) else value))
    return bool(getattr(value, "ndim", 0))


def _is_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
