"""torch's `param_groups`: the groups that the user gave, each split by the config's own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

from torch import Tensor

from updaters.config.group import Group
from updaters.errors import LayoutError
from updaters.interop.torch.arrays import same
from updaters.interop.torch.names import Model, plain_name
from updaters.interop.torch.param_group import ParamGroup, configured
from updaters.interop.torch.twins import ALL_KEYS, RECORD, other_values
from updaters.training.progress import Progress


class ParamGroups:
    """Keeps the list `dicts`, which users see and edit, in step with a run's progress."""

    def __init__(self, progress: Progress, model: Model) -> None:
        self._model, self.dicts = model, model.take_groups()
        self.live: list[ParamGroup] = []
        """A `ParamGroup` for each dict that has parameters."""
        self.given = [list(values["params"]) for values in self.dicts]
        """The tensors of each group as the user gave it, those that the config freezes included."""
        self._members: list[tuple[dict[str, Any], list[Tensor]]] = []
        self._rates_of: object = None
        self._timed: list[ParamGroup] = []
        trained = [x for x in progress.layout.values() if not x.frozen]
        kinds = {x.settings.kind: x for x in trained or progress.layout.values()}
        first, *others = (configured(progress, kinds[key]) for key in sorted(kinds))
        self.defaults = {key: x for key, x in first.items() if all(key in each for each in others)}
        """What the config gives a group. Schedulers look there for the keys that they can set."""
        self.marks = {RECORD: ""} if model.as_torch is None else model.as_torch
        """The keys that every group has. get_state_dict can carry only those that it finds there."""
        self.arrange(progress, self.dicts)

    def use(self, dicts: list[dict[str, Any]]) -> None:
        """Use the list that the user has assigned to `optimizer.param_groups`."""
        self.dicts = dicts

    def note_given(self, progress: Progress, dicts: list[dict[str, Any]]) -> None:
        names, outside = self._model.names.items(), self._model.outside
        frozen = [x for x, name in names if progress.layout[name].frozen and x not in outside]
        self.given = [list(values["params"]) for values in dicts] or [[]]
        self.given[0] = list(dict.fromkeys([*self.given[0], *frozen]))

    def arrange(
        self, progress: Progress, dicts: list[dict[str, Any]], by_hand: bool = False
    ) -> None:
        """Make the param groups by splitting `dicts` by the config's groups. Call `take` to apply them.

        A parameter that has been moved `by_hand` leaves its old group's settings behind.
        """
        layout, names = progress.layout, self._model.names
        settings = {x: layout[names[x]].settings for values in dicts for x in values["params"]}
        if len(settings) < sum(len(values["params"]) for values in dicts):
            raise LayoutError("some parameters appear in more than one parameter group.")
        # Frozen parameters get no group, as they would in torch; but torch insists on one.
        trains = not all(x.frozen for x in settings.values())
        known = {id(group.values): group for group in self.live}
        splits = []
        for values in dicts:
            parts: defaultdict[Any, list[Tensor]] = defaultdict(list)
            for tensor in values["params"]:
                if not (trains and settings[tensor].frozen):
                    parts[settings[tensor].kind].append(tensor)
            each, before = [parts[key] for key in sorted(parts)], known.get(id(values))
            edited: set[str] = set()
            if before and [self._names(progress, x) for x in each] != [before.names]:
                edited = before.edited(progress)
            splits.append((values, each, before, edited))
        live, arranged = [], []
        for values, each, before, edited in splits:
            if not values["params"]:
                values.update(self.defaults | values)
                arranged.append(values)
            name = values.get("name")
            for number, tensors in enumerate(each):
                arranged.append(own := values if tensors is each[-1] else dict(values))
                if number and isinstance(name, str):  # Lightning's monitor needs them distinct
                    own["name"] = f"{name}/{number}"
                live.append(self._group(progress, own, tensors, before, edited, by_hand))
        for values in arranged:
            values.update({key: x for key, x in self.marks.items() if key not in values})
        self._members = [(values, list(values["params"])) for values in arranged]
        self.dicts[:] = arranged
        self._set_live(live)

    def name(self, values: dict[str, Any]) -> None:
        """Set a group's "param_names". In torch's own form, only if the parameters came with names."""
        if self._model.as_torch is None or self._model.came_named:
            values["param_names"] = [self._model.names[x] for x in values["params"]]

    def own_values(
        self, values: dict[str, Any], saved: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The user's and schedulers' own entries in a group's `values`, or in what was `saved` for it."""
        return other_values(values if saved is None else saved, self._rules.get(id(values)))

    def rebind(self, progress: Progress) -> None:
        """Switch to a config that was amended for these groups, and so splits them as before."""
        self._set_live([group.under(progress) for group in self.live])

    def _set_live(self, live: list[ParamGroup]) -> None:
        self.live, self._rates_of = live, None
        self._rules = {id(group.values): group.rule for group in live}

    def _names(self, progress: Progress, tensors: list[Tensor]) -> list[str]:
        return list(dict.fromkeys(progress.layout[self._model.names[x]].name for x in tensors))

    def _group(
        self,
        progress: Progress,
        values: dict[str, Any],
        tensors: list[Tensor],
        before: ParamGroup | None,
        edited: set[str],
        by_hand: bool,
    ) -> ParamGroup:
        if not same(tensors, values["params"]):
            values["params"] = tensors
        self.name(values)
        names = self._names(progress, tensors)
        if before is not None and before.values is values and before.names == names:
            return before
        group = ParamGroup(progress.layout[names[0]], values, names)
        wanted = {key: values[key] for key in ALL_KEYS & values.keys()}
        if by_hand:
            progress.hyperparameters.forget(names)
        if before is not None:  # newcomers get the rate and the edits, but keep their own config
            wanted = {key: wanted[key] for key in edited & wanted.keys()}
            for key in before.shown:
                values.pop(key, None)
        if RECORD in values and group.follows_config(progress):  # its lr is a stale one of ours
            wanted.pop("lr", None)
        values.pop("lr", None)
        group.show(progress)
        values.update(wanted)
        return group

    def regroup(self, progress: Progress) -> None:
        """Split the given groups again, by a new config. Their hyperparameters are dropped."""
        notes: dict[Tensor, dict[str, Any]] = {}
        for values in self.dicts:
            notes |= dict.fromkeys(values["params"], self.own_values(values))
        order, dicts = {x: at for at, x in enumerate(notes)}, []
        for tensors in self.given:
            first = min(order.keys() & {*tensors}, key=order.__getitem__, default=None)
            dicts.append({**({} if first is None else notes[first]), "params": list(tensors)})
        self.live = []
        self.arrange(progress, dicts)

    def split_as(
        self, progress: Progress, names: Mapping[Tensor, str], saved: Sequence[Sequence[str]]
    ) -> list[tuple[dict[str, Any], int]]:
        """Split the groups as the `saved` ones were, and pair each with the number of its saved group.

        A parameter that was in no saved group goes with the first of its neighbours that was, and gets
        that one's settings.
        """
        numbers: dict[str, int | None] = {x: n for n, each in enumerate(saved) for x in each}
        if unknown := [name for name in names.values() if name not in numbers]:
            loosely = {plain_name(name): number for name, number in numbers.items()}
            numbers |= {name: loosely.get(plain_name(name)) for name in unknown}
        empty = (number for number, each in enumerate(saved) if not each)
        pieces: list[tuple[dict[str, Any], list[Tensor], int]] = []
        own_keys: set[str] = set()
        for values in self.dicts:
            own = [numbers[names[x]] for x in values["params"]]
            first = next((x for x in own if x is not None) if own else empty, len(saved))
            parts: defaultdict[int, list[Tensor]] = defaultdict(list, {first: []})
            for tensor, number in zip(values["params"], own, strict=True):
                parts[first if number is None else number].append(tensor)
            pieces += [(values if x == first else dict(values), parts[x], x) for x in parts]
            own_keys |= self.own_values(values).keys()
        if len(pieces) > len(self.dicts):
            pieces = sorted(pieces + [({}, [], number) for number in empty], key=lambda x: x[2])
            for values, tensors, _ in pieces:
                for key in (ALL_KEYS - own_keys) & values.keys():
                    del values[key]
                values["params"] = tensors
            self.live, dicts = [], [values for values, _, _ in pieces]
            self.note_given(progress, dicts)
            self.arrange(progress, dicts)
        for group in self.live:
            known = [name for name in group.names if numbers[name] is not None]
            if 0 < len(known) < len(group.names):
                group.align_with(progress, known[0])
        self.show(progress)
        return [(values, number) for values, _, number in pieces if number < len(saved)]

    def is_rearranged(self) -> bool:
        if len(self.dicts) != len(self._members):
            return True
        for values, (known, tensors) in zip(self.dicts, self._members, strict=True):
            now = values["params"]
            if values is not known or len(now) != len(tensors) or not all(map(is_, now, tensors)):
                return True
        return False

    def swaps(self) -> dict[Tensor, Tensor]:
        """Maps each tensor that has left the groups to the new one that stands in its place."""
        present = {x for values in self.dicts for x in values["params"]}
        return {
            old: new
            for values, (_, tensors) in zip(self.dicts, self._members, strict=False)
            if len(values["params"]) == len(tensors)
            for old, new in zip(tensors, values["params"], strict=True)
            if old not in present and isinstance(new, Tensor) and new not in self._model.names
        }

    def stepped(self) -> set[Tensor]:
        return {x for _, tensors in self._members for x in tensors}

    def take(self, progress: Progress) -> list[Group]:
        """Hand the run the edited hyperparameters. Returns the groups that the config must gain."""
        wanted: list[Group] = []
        for group in self.live:
            values, seen = group.values, group.seen
            if len(values) != len(seen) or not all(map(is_, values.values(), seen.values())):
                wanted += filter(None, [group.take(progress)])
        return wanted

    def show(self, progress: Progress) -> None:
        for group in self.live:
            group.show(progress)

    def show_rates(self, progress: Progress) -> None:
        """Write the next update's rates into the dicts. Call `take` first, or an edit of `lr` is lost."""
        changing, now = self._timed, (progress.hyperparameters, progress.hyperparameters.version)
        if now != self._rates_of:
            changing, self._rates_of = self.live, now
            self._timed = [group for group in self.live if group.moves_by_itself(progress)]
        for group in changing:
            group.show_rate(progress)
