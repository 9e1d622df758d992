"""Reads what a parameter is, and what its axes mean, off the conventions of names and shapes."""

import math
import re
from collections.abc import Mapping

from updaters.state.roles.found import Found, branches

EXPERTS = re.compile(r"experts?(_?\d+)?$")

_BIAS = re.compile(r"(.*_)?bias(es)?(_.*)?|b\d*|b_.*|beta|offset")
_SCALE = re.compile(r"scale|gamma(_?\d)?|g|gain|weight_g|layer_?scale\w*|lambda_?\d")
_NORM = re.compile(r"norm|(^|_)(ln|bn|gn|rms)(\d|_|$)")
_MATRIX = re.compile(r"(.*_)?(weights?|kernel)(_.*)?|w\d*|w_.*|lora_[ab]")
_OUTPUTS_LAST = re.compile(r"(.*_)?kernel(_.*)?|lora_[ab]")
_TABLE = re.compile(r"emb(ed|s?$|_)|^(wte|wpe|shared|table)$|bias_table")
_TOKEN = re.compile(r"tokens?$|^(cls|latents?)$|^pos_?(itions?|enc\w*)?$|(^|_)rel_pos|_pos$")
_BY_HEAD = re.compile(r"(query|key|value|q|k|v|qkv|wq|wk|wv)(_?proj\w*)?")
_SCANNED = re.compile(r"scan|^(layers|blocks)$")
_MOST_SIBLINGS = 8  # more than these are a whole model's, and no one layer's


def read(each: Found, siblings: Mapping[str, Found]) -> None:
    """Set a parameter's role and output axes. A matrix may later turn out to be a head or a router.

    `siblings` are the parameters of its layer, by the last part of their names.
    """
    leaf, ndim = each.leaf, len(each.own_shape)
    in_a_norm = bool(each.path and _NORM.search(each.layer))
    is_a_table = ndim == 2 and leaf in ("weight", "w") and _TABLE.search(each.layer)
    if _TABLE.search(leaf) or _TOKEN.search(leaf) or (is_a_table and len(siblings) == 1):
        each.be("embedding" if ndim else "other", (0,) if ndim else ())
    elif _BIAS.fullmatch(leaf):
        _read_bias(each, siblings, in_a_norm)
    elif _NORM.search(leaf) or (_SCALE.fullmatch(leaf) and (_long_axes(each) < 2 or in_a_norm)):
        each.be("norm")
    elif (ndim > 1 and _MATRIX.fullmatch(leaf)) or (ndim == 2 and each.is_expert):
        each.be("matrix", _outputs_of(each, siblings))
    elif ndim and leaf == "weight" and (in_a_norm or "bias" in siblings):
        each.be("norm")


def _long_axes(each: Found) -> int:
    return sum(length > 1 for length in each.own_shape)


def _read_bias(each: Found, siblings: Mapping[str, Found], in_a_norm: bool) -> None:
    """Set the role of a parameter that is named like a bias.

    One with several axes must fit a norm or a kernel beside it, since "b" may as well name a matrix.
    """
    shape, few = each.own_shape, siblings.values() if len(siblings) <= _MOST_SIBLINGS else ()
    kernels = [x.own_shape for x in few if len(x.own_shape) > 1 and _MATRIX.fullmatch(x.leaf)]
    has_scale = any(_SCALE.fullmatch(x.leaf) or x.leaf == "weight" for x in few)
    if not kernels and (in_a_norm or has_scale):
        each.be("norm")
    elif len(shape) < 2 or any(x[1:][-len(shape) :] == shape for x in kernels):
        each.be("bias")
    elif _long_axes(each) < 2 or "bias" in each.leaf:
        each.be("bias", (0,))


def _outputs_of(each: Found, siblings: Mapping[str, Found]) -> tuple[int, ...]:
    """A matrix's output axes: last in a `kernel` and first in a `weight`, unless its bias differs."""
    shape, leaf = each.own_shape, each.leaf
    names = f"{leaf}_bias", re.sub(r"weight|kernel", "bias", leaf), "b" + leaf[1:], "bias"
    bias = next((siblings[x].own_shape for x in names if x in siblings and x != leaf), ())
    is_kernel = bool(_OUTPUTS_LAST.fullmatch(leaf))
    if is_kernel and not bias and len(shape) == 3 and _BY_HEAD.fullmatch(each.layer):
        return -2, -1
    if is_kernel and 1 < len(bias) < len(shape) and shape[-len(bias) :] == bias:
        return tuple(range(-len(bias), 0))
    fits_first, fits_last = (bool(bias) and math.prod(bias) == shape[x] for x in (0, -1))
    if fits_first != fits_last:
        return (0,) if fits_first else (-1,)
    # DL4J, haiku and most code by hand have a `w` of inputs by outputs.
    return (-1,) if is_kernel or (fits_last and re.fullmatch(r"w\d*", leaf)) else (0,)


def find_stacks(members: list[Found], at: int = 0) -> None:
    """Mark the branches whose arrays all have an extra leading axis, as under scan or vmap."""
    lengths = {x.own_shape[0] if len(x.own_shape) > 1 else 0 for x in members}
    if len(lengths) == 1 and (length := lengths.pop()) and _shows_a_stack(members, at):
        nearest = members[0].path[:at][-1:]
        is_experts = any(EXPERTS.search(x) or "moe" in x for x in nearest)
        for each in members:
            each.stack(0 if is_experts else length)
    for own in branches(members, at).values():
        find_stacks(own, at + 1)


def _shows_a_stack(members: list[Found], at: int) -> bool:
    """Whether a branch is stacked: a bias or a scale has an axis too many, or its name says so."""
    vectors = [x for x in members if _BIAS.fullmatch(x.leaf) or _SCALE.fullmatch(x.leaf)]
    names = {x.name for x in vectors}
    matrices = [x for x in members if x.name not in names and not _NORM.search(x.layer)]
    if not any(len(x.own_shape) > 2 for x in matrices):
        return False
    # Attention's biases have a second axis anyway, for their heads.
    if any(_long_axes(x) > 1 + bool(_BY_HEAD.fullmatch(x.layer)) for x in vectors):
        return True
    name = members[0].path[at - 1] if at else ""
    is_named = EXPERTS.fullmatch(name) or _SCANNED.search(name) or name == "moe"
    is_a_list = any(part.isdigit() for x in members for part in x.path[at : at + 1])
    is_one_of_many = EXPERTS.fullmatch(name) and name[-1].isdigit()
    is_whole = all(len(x.own_shape) > 2 for x in matrices)
    return bool(is_named) and is_whole and not is_a_list and not is_one_of_many
