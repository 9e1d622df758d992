"""Works out each parameter's role, axes and depth, from what a framework says or else from names."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

from updaters.arrays import Shape
from updaters.config.settings import has_letters, matching
from updaters.config.structure import ROLES, Axes, Structure
from updaters.errors import LayoutError, brief, listed, suggest
from updaters.state.roles import conventions
from updaters.state.roles.blocks import blocks_of, in_forward_order, set_depths
from updaters.state.roles.found import Found, Path
from updaters.state.roles.heads import find_heads, find_routers

# Where PEFT keeps the layer that it wraps.
_WRAPPED = ("base_layer", "original_module")


def structures_of(
    shapes: Mapping[str, Shape],
    read: Callable[[Found], bool] | None = None,
    heads: Collection[str] = (),
) -> dict[str, Structure]:
    """Each parameter's role, axes and depth.

    A framework that knows the order of the layers passes `read`, which fills a parameter in and
    returns whether it recognised it. It may also name the `heads`.
    """
    if read is None and not has_letters(shapes):
        return {name: Structure("other", Axes((0,) if x else ())) for name, x in shapes.items()}
    found = [Found.of(name, shape) for name, shape in shapes.items()]
    if read is None:
        conventions.find_stacks(found)
    known = {each.name for each in found if read is not None and read(each)}
    layers: dict[Path, dict[str, Found]] = {}
    for each in found:
        layers.setdefault(each.path, {})[each.leaf] = each
    for each in found:
        if each.name not in known:
            conventions.read(each, layers[each.path])
    main, followers = _unwrapped(found)
    main = main if read else in_forward_order(main)
    find_routers(main)
    blocks = blocks_of(main)
    find_heads(main, blocks, set(heads), is_ordered=read is not None)
    set_depths(main, blocks)
    for each, leader in followers:
        each.place(leader.depth, leader.role if each.role in ("matrix", "embedding") else None)
    return {x.name: Structure(x.role, x.axes, x.depth) for x in found}


@lru_cache(4)
def by_names(shapes: tuple[tuple[str, Shape], ...]) -> dict[str, Structure]:
    """`structures_of` from names and shapes alone, cached since a sweep makes many runs of a model."""
    return structures_of(dict(shapes))


def _unwrapped(found: list[Found]) -> tuple[list[Found], list[tuple[Found, Found]]]:
    """Split off PEFT's adapters: the model's own parameters, and each added one with the one it adapts."""
    wrapped: dict[Path, dict[Path, Found]] = {}
    for each in found:
        if at := next((i for i, x in enumerate(each.path) if x in _WRAPPED), None):
            wrapped.setdefault(each.path[:at], {})[(*each.path[at + 1 :], each.leaf)] = each
    if not wrapped:
        return found, []
    main, followers = [], []
    for each in found:
        at = next((i for i in range(len(each.path) + 1) if each.path[:i] in wrapped), None)
        if at is None or each.path[at : at + 1] in [(x,) for x in _WRAPPED]:
            main.append(each)
        else:
            own = wrapped[each.path[:at]]
            same = own.get((*each.path[at + 2 :], each.leaf))  # a copy that trains in its place
            followers.append((each, same or max(own.values(), key=lambda x: len(x.shape))))
    for each in main:
        each.unwrap(_WRAPPED)
    return main, followers


def checked_roles(roles: Any) -> dict[str, str | Structure]:
    """Validate a user's `roles`. A `Layout` in their place gives its parameters' roles and axes."""
    if not isinstance(roles, Mapping):
        raise LayoutError(
            f"roles: expected a mapping such as {{'out.W': 'head'}}, got {brief(roles)}."
        )
    checked: dict[str, str | Structure] = {}
    for pattern, given in roles.items():
        role = given.lower() if isinstance(given, str) else getattr(given, "structure", given)
        if not (isinstance(role, Structure) or (isinstance(role, str) and role in ROLES)):
            raise LayoutError(
                f"roles[{brief(pattern)}]: expected one of {listed(ROLES)}, got {brief(given)}."
            )
        checked[str(pattern)] = role
    return checked


def stated(
    structures: Mapping[str, Structure], roles: Any, other_names: Mapping[str, str]
) -> dict[str, Structure]:
    """The structures with the user's `roles` applied. A later pattern wins."""
    result = dict(structures)
    for pattern, role in checked_roles(roles).items():
        if isinstance(role, Structure):
            result |= {pattern: role} if pattern in result else {}
            continue
        chosen = {pattern} if pattern in result else matching([pattern], result, other_names)
        if not chosen:
            raise LayoutError(
                f"roles: no parameter matches {pattern!r}. {suggest(pattern, result)}"
            )
        for name in chosen:
            depth = 0 if role == "head" else result[name].depth
            result[name] = Structure(role, result[name].axes, depth, True)
    return result
