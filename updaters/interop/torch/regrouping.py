"""Changes which param groups there are: one is added, or those of a saved run come back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from updaters.errors import LayoutError
from updaters.interop.torch.binding import Binding
from updaters.interop.torch.group import check_given, check_given_rate
from updaters.interop.torch.loan import Loan
from updaters.interop.torch.names import plain_name
from updaters.interop.torch.twins import RECORD, all_keys
from updaters.process import uninterrupted


def add(binding: Binding, given: dict[str, Any]) -> None:
    """Add a param group, or raise with the groups as they were."""
    run, model, dicts = binding.run, binding.model, binding.owner.param_groups
    with run.turns.lock, uninterrupted():
        binding.sync()
        known = dict(model.parameters), dict(model.names), dict(model.aliases), model.outside
        before = [(values, values["params"]) for values in dicts]
        try:
            given.update(model.take_in([given])[0])
            for key, value in binding.owner.defaults.items():
                if value != binding.groups.defaults.get(key):
                    given.setdefault(key, value)
            catalog = Loan(model).catalog(run.catalog.config, (), run.catalog.aliases)
            for tensor in given["params"]:
                check_given(entry := catalog[model.names[tensor]], given)
                check_given_rate(run, entry, given)
            moving = set(given["params"]) & binding.groups.stepped()
            counts = [run.clocks.history(binding.loan.names[x]).counts[0] for x in moving]
            if moving and (not model.is_given_whole or any(counts)):
                raise LayoutError("some parameters appear in more than one parameter group.")
            for values in dicts if moving else ():
                values["params"] = [x for x in values["params"] if x not in moving]
            dicts.append(given)
            binding.follow()
        except BaseException:
            model.parameters, model.names, model.aliases, model.outside = known
            dicts[:] = [values.update(params=tensors) or values for values, tensors in before]
            raise
        model.note_given([given])
        binding.groups.take()


def members(binding: Binding) -> list[list[str]]:
    return [
        [binding.loan.names[x] for x in values["params"]] for values in binding.owner.param_groups
    ]


def resume(
    binding: Binding, saved: Sequence[Sequence[str]] | None, values: Sequence[Mapping[str, Any]]
) -> None:
    """After the run has been filled. `saved` has each group's members then, and `values` its keys."""
    for own, number in adopt(binding, members(binding) if saved is None else saved):
        if number < len(values):
            kept = values[number].keys() - {"params", "param_names", RECORD}
            own.update(
                {key: values[number][key] for key in kept if key != "lr" or not own["params"]}
            )


def adopt(binding: Binding, saved: Sequence[Sequence[str]]) -> list[tuple[dict[str, Any], int]]:
    """Split the groups as the saved ones were, and pair each with its saved one's number.

    A parameter that was in none joins the first that shares its group now, and gets its settings.
    """
    groups, dicts, names = binding.groups, binding.owner.param_groups, binding.loan.names
    loosely = {plain_name(name): number for number, each in enumerate(saved) for name in each}
    exactly = {name: number for number, each in enumerate(saved) for name in each}
    numbers = {name: exactly.get(name, loosely.get(plain_name(name))) for name in names.values()}
    empty = (number for number, each in enumerate(saved) if not each)
    pieces: list[tuple[dict[str, Any], list[Tensor], int]] = []
    for values in dicts:
        own = [numbers[names[x]] for x in values["params"]]
        first = next((x for x in own if x is not None) if own else empty, len(saved))
        parts: defaultdict[int, list[Tensor]] = defaultdict(list, {first: []})
        for tensor, number in zip(values["params"], own, strict=True):
            parts[first if number is None else number].append(tensor)
        pieces += [(values if x == first else dict(values), parts[x], x) for x in parts]
    if len(pieces) > len(dicts):
        pieces = sorted(pieces + [({}, [], number) for number in empty], key=lambda piece: piece[2])
        for values, tensors, _ in pieces:
            for key in all_keys() & values.keys():
                del values[key]
            values["params"] = tensors
        groups.live = []
        groups.note_given([values for values, _, _ in pieces])
        dicts[:] = groups.arrange([values for values, _, _ in pieces])
    for group in groups.live:
        known = [name for name in group.names if numbers[name] is not None]
        if 0 < len(known) < len(group.names):
            group.align_with(known[0])
    groups.show()
    binding.show()
    return [(values, number) for values, _, number in pieces if number < len(saved)]
