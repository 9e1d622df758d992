"""torch's `param_groups`: the groups that the user gave, each split by the config's own."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from updaters.errors import LayoutError, warn
from updaters.interop.torch.equivalents import RECORD, all_keys, other_values
from updaters.interop.torch.group import Group
from updaters.interop.torch.naming import Model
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

    def arrange(self, dicts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The param groups for these. Call `take` to apply what they say."""
        catalog, names = self._run.catalog, self._model.names
        tensors = [x for values in dicts for x in values["params"]]
        if len(set(tensors)) < len(tensors):
            raise LayoutError("some parameters appear in more than one parameter group.")
        known = {id(group.values): group for group in self.live}
        # Frozen parameters get no group, as they would in torch; but torch insists on one.
        trains = any(not catalog[names[x]].frozen for x in tensors)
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
                self.live.append(self._group(own, parts[key], before))
        for values in arranged:
            values.setdefault(RECORD, "")  # get_state_dict can carry only keys that it finds here
            if self.live and not values["params"]:
                values.update(self.live[0].shown | values)
        self._members = [(values, list(values["params"])) for values in arranged]
        self._seen = None
        return arranged

    def _group(self, values: dict[str, Any], tensors: list[Tensor], before: Group | None) -> Group:
        if not same(tensors, values["params"]):
            values["params"] = tensors
        values["param_names"] = [self._model.names[x] for x in tensors]
        names = list(dict.fromkeys(self._run.catalog[x].name for x in values["param_names"]))
        if before is not None and before.values is values and before.names == names:
            return before
        group, wanted = (
            Group(self._run, values, names),
            {x: values[x] for x in all_keys() & values.keys()},
        )
        if before is not None:  # newcomers get the rate and the edits, but keep their own config
            wanted = {key: wanted[key] for key in before.edited() & wanted.keys()}
            for key in before.shown:
                values.pop(key, None)
        if RECORD in values and group.follows_config:  # it is one of ours, from another time
            wanted.pop("lr", None)
        values.pop("lr", None)
        group.show()
        values.update(wanted)
        if before is not None:
            group.insist_on(wanted)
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

    def take(self, anyway: bool = False) -> None:
        if anyway or self._seen is None or not same(self._values(), self._seen):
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


def common_values(dicts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The hyperparameters that all groups have, which schedulers look for in `defaults`."""
    return {x: dicts[0][x] for x in dicts[0] if x in all_keys() and all(x in d for d in dicts)}


def warn_of_scheduler(groups: Iterable[Mapping[str, Any]]) -> None:
    """For calls that return a new optimizer. A scheduler made anew would reset the rate."""
    if any("initial_lr" in group for group in groups):
        warn(
            "a torch scheduler still drives the old optimizer. To go on with it, set "
            "scheduler.optimizer to the returned one."
        )
