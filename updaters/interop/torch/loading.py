"""Loads a state dict: one of ours, the first release's, or that of torch's own optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from updaters.checkpoint import upgrade
from updaters.config.fields import to_number
from updaters.config.training import TrainingConfig
from updaters.errors import CheckpointError, ConfigError, LayoutError, brief, listed, warn
from updaters.interop.torch import record, regrouping, twins
from updaters.interop.torch.binding import Binding
from updaters.interop.torch.group import check_given, plain
from updaters.interop.torch.names import plain_name
from updaters.interop.torch.state_dict import TRAINING_WEIGHTS, record_of, share_of
from updaters.interop.torch.states import CODES, PER_WEIGHT_KEYS, arrays_of, assignment, state_keys
from updaters.interop.torch.twins import RECORD
from updaters.state.catalog import Parameter
from updaters.training.restore import WITHOUT_WEIGHTS, Restoration, Winner, restore
from updaters.training.run import Run
from updaters.training.window import Window


def load(binding: Binding, state_dict: Mapping[str, Any], winner: Winner) -> None:
    run = binding.run
    match state_dict:
        case {"updaters": saved, "param_groups": [*groups]}:
            source = record.first_form(saved)
            restore(run, source, winner, WITHOUT_WEIGHTS)
            binding.show()
            regrouping.resume(
                binding,
                None,
                groups if upgrade.is_config(source.run.config, run.catalog.config) else [],
            )
        case {"state": Mapping() as state, "param_groups": [_, *_] as groups} if all(
            isinstance(x, Mapping) and isinstance(x.get("params"), list) for x in groups
        ):
            # What is being loaded needs no copy of its own, though it may be the run's memory.
            given = [x for own in state.values() if isinstance(own, Mapping) for x in own.values()]
            spared, evaluation = binding.held.forget(given), run.training_weights
            try:
                run.team.together(run.sync)
                loader = run.team.together(lambda: _Loader(binding, state, groups, winner))
                if binding.in_eval:  # the model's weights are the caller's to load
                    run.training_weights = None
                restore(run, loader.record.source, winner, (), loader.prepare, loader.used)
            except BaseException:
                run.training_weights = evaluation
                raise
            finally:
                binding.held.watch(spared)
        case _:
            raise CheckpointError(
                f'expected an optimizer\'s state dict, with "state" and "param_groups", '
                f"got {brief(state_dict)}."
            )


@dataclass
class _Saved:
    state: Mapping[str, Any]
    group: int


class _Loader:
    def __init__(
        self, binding: Binding, state: Mapping[Any, Any], groups: Any, winner: Winner
    ) -> None:
        self._binding, self._groups, self._winner = binding, groups, winner
        text = next((values[RECORD] for values in groups if values.get(RECORD)), None)
        self._is_torchs = text is None
        self.record = record.unpacked(text or record_of(binding))
        if self.record.share not in ([], share_of(binding.run)):
            rank, ranks = self.record.share
            raise CheckpointError(
                f"the state_dict holds another rank's share: that of rank {rank} of {ranks}. "
                "To change the number of ranks, use save and restore."
            )
        keys = [(key, number) for number, values in enumerate(groups) for key in values["params"]]
        self._saved = {
            name: _Saved(state.get(key) or {}, number)
            for name, (key, number) in zip(self._names([key for key, _ in keys]), keys, strict=True)
        }
        ids = {key for key, _ in keys}
        self._loose = {key: x for key, x in state.items() if key not in ids}
        self.used = [name for name, saved in self._saved.items() if _count(saved.state)]

    def _names(self, keys: list[Any]) -> list[str]:
        """Our name for each saved parameter."""
        binding, groups = self._binding, self._groups
        names, catalog = binding.loan.names, binding.run.catalog
        ours = {plain_name(x): catalog[x].name for x in (*catalog.tied, *catalog)}
        theirs = [name for values in groups for name in values.get("param_names", ())]
        if not self._is_torchs and keys == list(range(len(self.record.names))):
            # A name that is not ours is the restore's to report.
            return [
                x if x in catalog.entries else ours.get(plain_name(x), x) for x in self.record.names
            ]
        # set_state_dict gives names of its own as keys, and has put them in our order.
        by_name = len(theirs) == len(keys) and all(isinstance(key, int) for key in keys)
        if by_name and all(plain_name(name) in ours for name in theirs):
            return [ours[plain_name(name)] for name in theirs]
        live = [values["params"] for values in binding.owner.param_groups]
        for option in (live, binding.groups.given):
            for tensors in (option, [[x for x in xs if x.requires_grad] for xs in option]):
                if [*map(len, tensors)] == [len(values["params"]) for values in groups]:
                    return [names[x] for xs in tensors for x in xs]
        raise CheckpointError(
            f"the state_dict has groups of {[len(values['params']) for values in groups]} parameters "
            f"without our names, and this optimizer has {[*map(len, live)]}. Give it the same groups, "
            "or load it into the torch optimizer that wrote it, and pass that to from_torch."
        )

    def prepare(self, restoration: Restoration) -> Callable[[], None]:
        binding, buffers = self._binding, restoration.buffers
        assignments, training_weights, advances = [], {}, []
        for name, entry in buffers.catalog.items():
            saved, lent = self._saved.get(name), binding.loan.lent[name]
            if entry.idle:
                continue
            # A parameter that is in no group is in no state dict.
            values = self._values(restoration, name, saved.state if saved else {})
            try:
                assignments.append(
                    assignment(
                        buffers, lent, values, restoration.saved.catalog[restoration.sources[name]]
                    )
                )
                if saved:
                    self._check_rectified(entry, self._groups[saved.group])
                    check_given(entry, self._edits(saved.group, restoration.buffers.catalog.config))
                if self.record.in_eval and TRAINING_WEIGHTS in values:
                    where = f"the training weights of {name!r}"
                    weights = lent.flattened(values[TRAINING_WEIGHTS], where)
                    training_weights[name] = weights.astype(lent.flat.dtype)
            except (ConfigError, LayoutError) as error:
                raise CheckpointError(
                    f"the state_dict does not fit, so nothing was loaded: {error}"
                ) from None
            recorded = restoration.saved.histories[restoration.sources[name]].counts[0]
            advances.append(_count(values) - (0 if self._is_torchs else recorded))
        if self.record.in_eval and not self._is_torchs and not training_weights:
            raise CheckpointError(
                "the state_dict was taken in eval mode, but lacks the training weights."
            )
        return lambda: self._finish(assignments, training_weights, max(advances, default=0))

    def _check_rectified(self, entry: Parameter, theirs: Mapping[str, Any]) -> None:
        """torch's Adam and RAdam have the same state, and differ only in their groups' keys."""
        is_radam = "decoupled_weight_decay" in theirs and not {"amsgrad", "momentum_decay"} & {
            *theirs
        }
        wants_radam = twins.twin_of(entry.updater) is torch.optim.RAdam
        differs = "amsgrad" in theirs if wants_radam else is_radam
        if differs and self._is_torchs and self._winner != "current":
            raise ConfigError(
                f"it is {'RAdam' if is_radam else 'Adam'}'s, and {entry.name!r} uses "
                f'{entry.updater.type}. To change the rule and keep the moments, pass config="current".'
            )

    def _values(
        self, restoration: Restoration, name: str, state: Mapping[str, Any]
    ) -> dict[str, Any]:
        entry = restoration.buffers.catalog[name]
        slots = [key for key, (slot, _) in arrays_of(restoration.buffers, name).items() if slot]
        values = dict.fromkeys(["step", *slots, *entry.updater.scalars()]) | dict(state)
        others = {key for key, x in state.items() if _holds_arrays(x)}
        for key in (key for key in slots if key + CODES in state):
            del values[key]
        missing = [key for key in slots if values.get(key, True) is None]
        is_coded = any(_is_integers(values.get(key)) for key in slots)
        if (
            is_coded
            or (missing and (others or state.get("step")))
            or (self._is_torchs and not slots and others - {*PER_WEIGHT_KEYS.values()})
        ):
            raise CheckpointError(
                f"the state_dict has {listed(state)} for {name!r}, but its {entry.updater.type} keeps "
                f"{listed(slots) or 'nothing'}. Load it into the torch optimizer that wrote it, and "
                "pass that to from_torch."
            )
        recorded = restoration.saved.histories[restoration.sources[name]].counts[0]
        count = _count(state)
        is_rounded = not self._is_torchs and recorded > 2**24 and abs(count / recorded - 1) < 2**-23
        return values | {"step": recorded if is_rounded else count}

    def _finish(
        self,
        assignments: list[Callable[[Run], None]],
        training_weights: dict[str, Any],
        advance: int,
    ) -> None:
        binding, run = self._binding, self._binding.run
        for assign in assignments:
            assign(run)
        # torch may have gone on with a dict of ours, and left the record as it was.
        run.take_over(advance if self._is_torchs else run.iteration.item() + max(advance, 0))
        if self._is_torchs:
            run.window = Window.empty(len(run.catalog))
        if not run.window.calls:
            run.buffers.clear_accumulator()
        if not any(PER_WEIGHT_KEYS["average"] in x.state for x in self._saved.values()):
            run.buffers.restart_average()
        binding.in_eval, run.training_weights = bool(training_weights), training_weights or None
        binding.show()
        notes = {"": self._loose}
        for name in self._saved.keys() & binding.loan.lent.keys():
            own, tensor = self._saved[name].state, binding.loan.lent[name].tensor
            ours = {TRAINING_WEIGHTS, *state_keys(run.catalog[name].updater)}
            notes[name] = {
                key: x
                for key, x in binding.states.notes({tensor: own}, tensor).items()
                if key not in ours
            }
        binding.states.set_notes(
            binding.state, binding.loan, {name: x for name, x in notes.items() if x}
        )
        self._edit_groups()

    def _edits(self, number: int, config: TrainingConfig) -> dict[str, Any]:
        """As in torch, a saved group's values win: here, those that the record does not account for."""
        values, shown = self._groups[number], {}
        if self._winner == "current" and (
            self._is_torchs or not upgrade.is_config(self.record.source.run.config, config)
        ):
            return {}
        if not self._is_torchs and number < len(self.record.shown):
            shown = self.record.shown[number]
        edited = {
            key
            for key in twins.all_keys() & values.keys()
            if plain(values[key]) != plain(shown.get(key))
        }
        if "decoupled_weight_decay" in edited:  # which means nothing without it
            edited |= {"weight_decay"} & values.keys()
        return {key: plain(values[key]) for key in edited}

    def _edit_groups(self) -> None:
        binding, config = self._binding, self._binding.run.catalog.config
        saved: list[list[str]] = [[] for _ in self._groups]
        for name, own in self._saved.items():
            saved[own.group].append(name)
        same_config = upgrade.is_config(self.record.source.run.config, config)
        pairs = regrouping.adopt(binding, saved)
        scheduled = {id(group.values) for group in binding.groups.live if group.follows_config}
        for values, number in pairs:
            values.update(twins.other_values(self._groups[number]) if same_config else {})
            edits = self._edits(number, config).items()
            values.update(
                {key: x for key, x in edits if key != "lr" or id(values) not in scheduled}
            )
        if self._is_torchs and self._winner != "current":
            numbers = {id(values): number for values, number in pairs}
            for group in binding.groups.live:
                if "betas" in (theirs := self._groups[numbers.get(id(group.values), 0)]):
                    group.take_epsilon_mode("corrected" if "weight_decay" in theirs else "raw")
        trained = [
            name
            for group in binding.groups.live
            for name in group.names
            if not binding.run.catalog[name].idle
        ]
        if self._is_torchs and (absent := [name for name in trained if name not in self._saved]):
            warn(f"the state_dict has nothing for {listed(absent)}, which start afresh.")


def _count(state: Mapping[str, Any]) -> int:
    """torch's SGD and Muon keep none, and need only to know that they have begun."""
    try:
        if state.get("step") is None:
            return int(any(isinstance(value, Tensor) for value in state.values()))
        return int(to_number(state["step"]))
    except (ValueError, OverflowError, AttributeError):
        raise CheckpointError(
            f"the state_dict has no usable step count in {brief(state)}."
        ) from None


def _holds_arrays(value: Any) -> bool:
    """bitsandbytes keeps its moments in a dict of their own."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_arrays, value.values() if isinstance(value, Mapping) else value))
    return bool(getattr(value, "ndim", 0))


def _is_integers(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
