"""Reads the state dict of bitsandbytes' AdamW as one of torch's."""

from collections.abc import Mapping
from typing import Any

import torch

from updaters.errors import CheckpointError

_WRAPPED = "__bnb_optimizer_quant_state__"
_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
_BLOCKS = (256, 2048)  # values for each scale, since 0.44 and before it


def decoded(state: Mapping[Any, Any], groups: list[Any]) -> tuple[Mapping[Any, Any], list[Any]]:
    """The state and groups of bitsandbytes' AdamW in torch's form. Any others are returned as they are.

    That includes its Lion and AdEMAMix, whose moments are not Adam's.
    """
    owns = {key: {**x, **x.get(_WRAPPED, {})} for key, x in state.items() if _is_theirs(x)}
    is_adam = all(len(x.get("betas", ())) == 2 for x in groups)
    if not (
        owns and is_adam and all("state2" in x and "unorm_vec" not in x for x in owns.values())
    ):
        return state, groups
    moments = {
        key: {"step": own["step"], **{name: _moment(own, x) for x, name in _MOMENTS.items()}}
        for key, own in owns.items()
    }
    as_adamw = {"decoupled_weight_decay": True, "amsgrad": False}
    return {**state, **moments}, [{**x, **as_adamw} for x in groups]


def _is_theirs(own: Any) -> bool:
    return isinstance(own, Mapping) and (_WRAPPED in own or "state1" in own)


def _moment(own: Mapping[str, Any], number: str) -> Any:
    """One of Adam's moments as floats. An 8-bit code indexes a table, which each block's maximum scales."""
    codes = own[f"state{number}"]
    if codes.dtype != torch.uint8:
        return codes
    scales, size = own.get(f"absmax{number}", ()), codes.numel()
    if (block := next((x for x in _BLOCKS if -(-size // x) == len(scales)), None)) is None:
        raise CheckpointError(
            "the state_dict has bitsandbytes' 8-bit state, but not in blocks of 256 or 2048 values."
        )
    values = own[f"qmap{number}"][codes.flatten().int()]
    return (values * scales.repeat_interleave(block)[:size]).view(codes.shape)
