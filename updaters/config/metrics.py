"""Which way a metric improves, where its name leaves no doubt."""

import re

from updaters.errors import ConfigError

_LOSSES = {
    *("loss", "error", "err", "cost", "nll", "perplexity", "ppl", "crossentropy", "xent"),
    *("mse", "mae", "rmse", "wer", "cer"),
}
# Words that may follow a loss's name, as in "loss/val" and "val_loss_epoch".
_QUALIFIERS = {
    *("train", "training", "val", "valid", "validation", "eval", "dev", "test"),
    *("epoch", "step", "mean", "avg", "average", "total", "rate"),
}
_REVERSING = {"neg", "negative", "negated", "minus", "inverse", "inv", "at"}


def is_loss(name: str) -> bool:
    words = [x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    last = next((x for x in reversed(words) if x not in _QUALIFIERS), "")
    is_named = last in _LOSSES or last.endswith("loss") or words[-2:] == ["cross", "entropy"]
    return is_named and _REVERSING.isdisjoint(words) and not re.match(r"\d* *-|1 */", name)


def direction_needed(name: str, higher: str, lower: str) -> ConfigError:
    return ConfigError(
        f"{name!r} is not plainly a loss, so say which way it improves: {higher} if higher is "
        f"better, or {lower} if lower is."
    )
