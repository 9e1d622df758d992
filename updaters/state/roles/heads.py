"""Tells heads, routers and patch embeddings from the hidden matrices, by where they lie."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import zip_longest

from updaters.state.roles.conventions import EXPERTS
from updaters.state.roles.found import Found, Path, numbered

HEAD = re.compile(
    r"(?!pre_)(\w+_)?(heads?|classifier|logits|unembed\w*|readout|score)(_?\d|_\w+)?|qa_outputs"
)
LAST = re.compile(r"(fc|out|output|final)(_?(layer|proj|linear|dense))?")  # outside any block

_ROUTER = re.compile(r"(\w+_)?(router|gate|gating|wg)(_(layer|linear|weight|network))?")
_DOWN = re.compile(r"down|out|w2|wo|c_proj")
_QUERIES = re.compile(r"query|q|q_proj|wq|qkv|to_qkv|to_q|in_proj\w*")
_PROJECTIONS = ("weight", "kernel", "w", "weight_v", "weight_orig")


def is_in_a_head(each: Found) -> bool:
    return any(map(HEAD.fullmatch, each.path or [each.leaf]))


def find_routers(found: list[Found]) -> None:
    """Mark the routers of mixtures of experts, and by their width find the experts' output axes."""
    experts: defaultdict[Path, list[Found]] = defaultdict(list)
    for each in found:
        named = [at for at, x in enumerate(each.path) if EXPERTS.search(x)]
        if named or each.is_expert:
            experts[each.path[: named[0] if named else -1]].append(each)
    for each in found:
        if len(each.own_shape) != 2 or each.is_expert or each.role not in ("matrix", "other"):
            continue
        parts = (*each.path, each.leaf)
        gates = [at for at, x in enumerate(parts) if _ROUTER.fullmatch(x)]
        beside = next((experts[parts[:at]] for at in gates if parts[:at] in experts), [])
        if beside or any("router" in parts[at] for at in gates):
            each.place(role="router")
            _orient([x for x in beside if x.is_expert and x.role == "matrix"], each.fan_in)


def _orient(stacks: list[Found], hidden: int) -> None:
    """Set the output axis of stacked experts, from the model's `hidden` width.

    That width is a down projection's output, and any other projection's input. A square matrix is
    taken to be stored like the others.
    """
    stacks, outputs = [x for x in stacks if len(x.own_shape) == 2], None
    for each in sorted(stacks, key=lambda x: x.own_shape.count(hidden) != 1):
        if each.own_shape.count(hidden) == 1:
            at = each.own_shape.index(hidden)
            outputs = at if _DOWN.search(f"{each.layer} {each.leaf}") else 1 - at
        if outputs is not None:
            each.be("matrix", (outputs,))


def _find_embeddings(found: list[Found], loose: list[Found]) -> None:
    """Mark the `loose` projections that embed: those named so, and a ViT's patch projection.

    That is a filter on pixels. Its module also holds tokens or positions of the same width.
    """
    tokens = {
        (x.path[:at], x.shape[-1])
        for x in found
        if x.role == "embedding" and len(x.shape) > 2
        for at in range(len(x.path) + 1)
    }
    for each in loose:
        is_first_filter = len(each.shape) > 3 and each.reads_pixels
        makes_tokens = is_first_filter and (each.path[:-1], each.width) in tokens
        if (makes_tokens or any("embed" in x for x in each.path)) and not is_in_a_head(each):
            each.place(role="embedding")


def find_heads(
    found: list[Found], in_blocks: Collection[str], declared: Collection[str], is_ordered: bool
) -> None:
    """Mark the heads: projections outside the blocks, whose outputs no other layer takes in.

    If the model has `declared` some, any other must be named like a head. If the order of the layers
    is only a guess, a head must show by its name or its number.
    """
    loose = [x for x in found if x.role == "matrix" and x.name not in in_blocks and not x.stacked]
    _find_embeddings(found, loose)
    matrices = [x for x in found if x.role in ("matrix", "embedding", "router")]
    attention = {x.path[:-1] for x in matrices if x.path and _QUERIES.fullmatch(x.layer)}
    attention |= {x.path for x in matrices if x.path and _QUERIES.fullmatch(x.leaf)}
    candidates = {
        x.name
        for x in loose
        if x.role == "matrix"
        and numbered(x.leaf)[0] in _PROJECTIONS
        and x.path[:-1] not in attention
    }
    families = Counter((x.path[:-1], numbered(x.layer)[0]) for x in matrices)
    first_made = {x.width: at for at, x in reversed([*enumerate(matrices)])}
    last_taken = {x.fan_in: at for at, x in enumerate(matrices) if x.role != "embedding"}

    def is_head(at: int, each: Found, after: Found | None) -> bool:
        if is_in_a_head(each) or each.name in declared:
            return after is None or after.fan_in != each.width
        if declared:
            return False
        if after is None:
            stem, number = numbered(each.layer)
            is_last_of_its_kind = number is not None and families[each.path[:-1], stem] > 1
            is_named = LAST.fullmatch(each.layer) or stem == "dense_"
            return at > 0 and bool(is_ordered or is_named or is_last_of_its_kind)
        # One of several, as of an actor and a critic. A gate or a fork may halve or double a width.
        widths = each.width, 2 * each.width, each.width // 2
        is_taken = any(last_taken.get(x, -1) > at for x in widths)
        is_fed = first_made.get(each.fan_in, at) < at
        ends = after.path[:-1] != each.path[:-1] or after.fan_in == each.fan_in
        return is_ordered and len(each.shape) == 2 and is_fed and ends and not is_taken

    for at, (each, after) in enumerate(zip_longest(matrices, matrices[1:])):
        is_declared = each.name in declared and each.role == "matrix"
        is_the_last_declared = is_declared and (after is None or after.name not in declared)
        if is_the_last_declared or (
            (is_declared or each.name in candidates) and is_head(at, each, after)
        ):
            each.place(role="head")
