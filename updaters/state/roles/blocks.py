"""Finds a model's repeated blocks, the order of its layers, and each parameter's depth."""

import re
from collections import defaultdict
from itertools import groupby, pairwise

from updaters.state.roles.conventions import EXPERTS
from updaters.state.roles.found import Found, Path, branches, numbered
from updaters.state.roles.heads import HEAD, LAST, is_in_a_head

Blocks = dict[str, Path]
"""By a parameter's name, the path of the block that it is in."""

_LISTS = re.compile(r"layers?|blocks?|stages?|h$|attention")
_STEM = re.compile(
    r"emb|stem|patch|wte|wpe|^batchnorm_0|(^|_)(init|pre|in|input|conv\d*|bn\d*)(_|$)"
)


def blocks_of(members: list[Found], at: int = 0, is_inner: bool = False) -> Blocks:
    """Find the repeated block that each parameter is in. A stage that only lists blocks is not one."""
    children, families = branches(members, at), defaultdict[str, list[str]](list)
    for key in children:
        stem, number = numbered(key)
        if number is not None:
            families[stem].append(key)
    repeated = {x for keys in families.values() for x in _repeated(keys, children, at, is_inner)}
    blocks: Blocks = {}
    for key, own in children.items():
        if EXPERTS.search(key) and not any(x.layers for x in own):
            continue
        inner = blocks_of(own, at + 1, is_inner or key in repeated)
        is_a_stage = inner and sum(x.role == "matrix" and x.name not in inner for x in own) < 2
        if key not in repeated:
            blocks |= inner
        elif is_a_stage:  # what else it has goes with the nearest of its blocks
            nearest = next(iter(inner.values()))
            for each in own:
                nearest = blocks[each.name] = inner.get(each.name, nearest)
        else:
            blocks |= dict.fromkeys((x.name for x in own), own[0].path[: at + 1])
    return blocks


def _repeated(
    siblings: list[str], children: dict[str, list[Found]], at: int, is_inner: bool
) -> list[str]:
    """The numbered siblings that are blocks, going by their list's name or by their being alike."""
    keys = [x for x in siblings if sum(y.role == "matrix" for y in children[x]) > 1]
    if not keys or any(map(HEAD.fullmatch, (path := children[keys[0]][0].path)[: at + 1])):
        return []
    stem, is_alone = numbered(keys[0])[0], len(siblings) == 1
    is_a_list = _LISTS.search(stem or (path[at - 1] if at else ""))
    if (is_a_list and (is_alone or not is_inner)) or (is_alone and is_inner and not stem):
        return keys
    parts = [{(x.path[at + 1 :], x.leaf, len(x.shape)) for x in children[key]} for key in keys]
    alike = [2 * len(a & b) >= min(len(a), len(b)) for a, b in pairwise(parts)]
    return [key for i, key in enumerate(keys) if any(alike[max(i - 1, 0) : i + 1])]


def in_forward_order(found: list[Found]) -> list[Found]:
    """Guess the order of the layers from their names, since JAX sorts a tree's keys.

    The stem comes first, then the blocks, the other layers, and a head that is named as one.
    """

    def natural(each: Found) -> object:
        parts = (numbered(x.replace("decoder", "~decoder")) for x in each.path)
        return [(stem, number or 0) for stem, number in parts], each.role != "matrix", each.leaf

    ordered = sorted(found, key=natural)  # type: ignore[arg-type]
    blocks = blocks_of(ordered) or _submodules(ordered)
    inside = {x.name: x for x in ordered if x.name in blocks or x.layers}
    outside = [x for x in ordered if x.name not in inside]
    matrices = {x.path: x for x in outside if x.role == "matrix"}
    feeders = _feeders([*inside.values()], outside, blocks)

    def stage(each: Found) -> tuple[int, bool, int]:
        number, matrix = numbered(each.layer)[1] or 0, matrices.get(each.path)
        # Of the layers that only their numbers put in order, filters and their norms come first.
        is_layer_norm = "norm" in each.layer and "batch" not in each.layer
        is_dense = len(matrix.own_shape) == 2 if matrix else is_layer_norm
        if each.name in inside:
            return 1, False, 0
        if is_in_a_head(each) or LAST.fullmatch(each.layer):
            return 3, False, 0
        if not inside:
            return -(each.role == "embedding"), is_dense, number
        is_stem = each.role == "embedding" or any(map(_STEM.search, each.path))
        is_first_filter = matrix and not is_dense and not number
        return 0 if is_stem or is_first_filter or each.path in feeders else 2, False, number

    return sorted(ordered, key=stage)


def _submodules(found: list[Found]) -> Blocks:
    """Blocks for a model that repeats none: its submodules with several matrices, such as an RNN cell."""
    children = branches(found, 0).items()
    large = {key: own for key, own in children if sum(x.role == "matrix" for x in own) > 1}
    if len(children) == 1 or any(x.layers for x in found):
        return {}
    return {x.name: (key,) for key, own in large.items() if not HEAD.fullmatch(key) for x in own}


def _feeders(inside: list[Found], outside: list[Found], blocks: Blocks) -> set[Path]:
    """The dense layers that lead into the blocks, in a model that has no embedding or convolution first."""
    if not inside or any(x.role == "embedding" or len(x.own_shape) > 3 for x in outside):
        return set()
    first = blocks.get(inside[0].name)
    taken = {x.fan_in for x in inside if x.role == "matrix" and blocks.get(x.name) == first}
    dense = [x for x in outside if x.role == "matrix"]
    return {
        x.path
        for x in dense
        if x.width in taken
        and (x.fan_in not in taken or (len(dense) > 1 and not numbered(x.layer)[1]))
    }


def set_depths(found: list[Found], blocks: Blocks) -> None:
    """Set depths as timm does: 0 for the head, 1 for the last block and its norm, most for the stem."""
    if not blocks and not any(x.layers for x in found):  # then each hidden layer is a block
        hidden = {x.path or (x.name,) for x in found if x.role == "matrix"}
        blocks = {x.name: key for x in found if (key := x.path or (x.name,)) in hidden}
    levels = {block: level for level, block in enumerate(dict.fromkeys(blocks.values()), start=1)}
    top = len(levels) + max(x.layers for x in found) + 1
    last = max((at for at, x in enumerate(found) if x.name in blocks or x.layers), default=-1)
    level, at = 0, 0
    for _, members in groupby(found, lambda x: x.path or x.name):
        own = [*members]
        roles, first = {x.role for x in own}, own[0]
        is_on_top = roles & {"head", "matrix"} or is_in_a_head(first) or "fc_norm" in first.path
        if first.name in blocks:
            level = levels[blocks[first.name]]
        elif first.layers:
            level = top - 1
        elif at > last and is_on_top:
            level = top
        for each in own:
            if each.role == "embedding" and each.name not in blocks:
                each.place(top)
            elif not each.layers:
                each.place(0 if "head" in roles else top - level)
        at += len(own)
