"""torch's `param_groups`: the groups that the user gave, each split by the config's own."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from updaters.errors import LayoutError
from updaters.interop.torch.group import Group
from updaters.interop.torch.names import Model
from updaters.interop.torch.twins import RECORD, all_keys, hyperparameters, other_values
from updaters.training.run import Run


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether they hold the very same objects. `==` would compare tensors' values."""
    return len(first) == len(second) and all(map(is_, first, second))


class Groups:
    def __init__(self, run: Run, model: Model) -> None:
        self._run, self._model = run, model
        self.live: list[Group] = []
        self.given: list[list[Tensor]] = []
        """The tensors of each group as the user gave it, those that the config freezes included."""
        self._members: list[tuple[dict[str, Any], list[Tensor]]] = []
        self._seen: list[Any] | None = None
        self.defaults = _defaults(run)
        """What the config gives a group. Schedulers look there for the keys that they can set."""

    def note_given(self, dicts: list[dict[str, Any]]) -> None:
        names, outside = self._model.names.items(), self._model.outside
        frozen = [x for x, name in names if self._run.catalog[name].frozen and x not in outside]
        self.given = [list(values["params"]) for values in dicts] or [[]]
        self.given[0] = list(dict.fromkeys([*self.given[0], *frozen]))

    def arrange(self, dicts: list[dict[str, Any]], by_hand: bool = False) -> list[dict[str, Any]]:
        """The param groups for these. Call `take` to apply what they say.

        A parameter that has been moved `by_hand` leaves its old group's settings behind.
        """
        catalog, names = self._run.catalog, self._model.names
        tensors = [x for values in dicts for x in values["params"]]
        if len(set(tensors)) < len(tensors):
            raise LayoutError("some parameters appear in more than one parameter group.")
        known = {id(group.values): group for group in self.live}
        # Frozen parameters get no group, as they would in torch; but torch insists on one.
        trains = any(not catalog[names[x]].frozen for x in tensors)
        edits = {key: group.edited() for key, group in known.items()}
        self.live, arranged = [], []
        for values in dicts:
            parts: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)
            for tensor in values["params"]:
                if not (trains and catalog[names[tensor]].frozen):
                    parts[catalog[names[tensor]].settings.groups].append(tensor)
            if not values["params"]:
                arranged.append(values)
            before = known.get(id(values))
            for number, key in enumerate(sorted(parts), start=1 - len(parts)):
                arranged.append(own := dict(values) if number else values)
                self.live.append(
                    self._group(own, parts[key], before, edits.get(id(values), set()), by_hand)
                )
        for values in arranged:
            values.setdefault(RECORD, "")  # get_state_dict can carry only keys that it finds here
            if not values["params"]:
                values.update(self.defaults | values)
        self._members = [(values, list(values["params"])) for values in arranged]
        self._seen = None
        return arranged

    def _group(
        self,
        values: dict[str, Any],
        tensors: list[Tensor],
        before: Group | None,
        edited: set[str],
        by_hand: bool,
    ) -> Group:
        if not same(tensors, values["params"]):
            values["params"] = tensors
        values["param_names"] = [self._model.names[x] for x in tensors]
        names = list(dict.fromkeys(self._run.catalog[x].name for x in values["param_names"]))
        if before is not None and before.values is values and before.names == names:
            return before
        group = Group(self._run, values, names)
        wanted = {key: values[key] for key in all_keys() & values.keys()}
        if by_hand:
            self._run.tuning.forget(names)
        if before is not None:  # newcomers get the rate and the edits, but keep their own config
            wanted = {key: wanted[key] for key in edited & wanted.keys()}
            for key in before.shown:
                values.pop(key, None)
        if RECORD in values and group.follows_config:  # it is one of ours, from another time
            wanted.pop("lr", None)
        values.pop("lr", None)
        group.show()
        values.update(wanted)
        return group

    def regrouped(self, dicts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """For another config. Only what is not a hyperparameter stays."""
        notes = {x: other_values(values) for values in dicts for x in values["params"]}
        self.live = []
        return self.arrange(
            [
                {**next((notes[x] for x in tensors if x in notes), {}), "params": list(tensors)}
                for tensors in self.given
            ]
        )

    def is_rearranged(self, dicts: list[dict[str, Any]]) -> bool:
        if len(dicts) != len(self._members):
            return True
        for values, (known, tensors) in zip(dicts, self._members, strict=True):
            if values is not known or not same(values["params"], tensors):
                return True
        return False

    def swaps(self, dicts: list[dict[str, Any]]) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that has left, with the new one that stands in its place."""
        present = {x for values in dicts for x in values["params"]}
        return [
            (old, new)
            for values, (_, tensors) in zip(dicts, self._members, strict=False)
            if len(values["params"]) == len(tensors)
            for old, new in zip(tensors, values["params"], strict=True)
            if old not in present and isinstance(new, Tensor) and new not in self._model.names
        ]

    def stepped(self) -> set[Tensor]:
        return {x for _, tensors in self._members for x in tensors}

    def take(self) -> None:
        if self._seen is None or not same(self._values(), self._seen):
            self._seen = None
            for group in self.live:
                group.take()
            self._note()

    def show(self) -> None:
        for group in self.live:
            group.show()
        self._seen = None

    def show_rates(self) -> None:
        """Directly after `take`, or else an edit of the rate is lost."""
        changed = False
        for group in self.live:
            changed |= group.show_rate()
        if changed and self._seen is not None:
            self._seen = self._values()

    def _values(self) -> list[Any]:
        return [*chain.from_iterable([group.values.values() for group in self.live])]

    def _note(self) -> None:
        """Unless one can be changed in place, an edit shows as another object."""
        shown = [group.values[key] for group in self.live for key in group.shown]
        parts = chain.from_iterable(x if type(x) is tuple else (x,) for x in shown)
        if all(isinstance(x, float | int | str | tuple | None) for x in parts):
            self._seen = self._values()


def _defaults(run: Run) -> dict[str, Any]:
    entries = [entry for entry in run.catalog.values() if not entry.frozen] or [
        *run.catalog.values()
    ]
    kinds = {entry.settings.groups: entry.settings for entry in entries}
    each = [hyperparameters(kinds[key]) for key in sorted(kinds)]
    rate = run.tuning.configured_rate(kinds[min(kinds)], run.iteration.item(), run.epoch)
    common = {key: x for key, x in each[0].items() if all(key in values for values in each)}
    return {"lr": 1.0 if math.isnan(rate) else rate, **common}
