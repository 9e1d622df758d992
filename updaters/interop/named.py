"""What the adapters share: configs built by name, and what cannot be handed over."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from updaters.config.settings import Settings, exactly
from updaters.config.training import TrainingConfig

# The fields of `Settings` that another framework may set for each parameter.
SETTINGS = ("updater", "regularization", "clip", "constraints", "divide_by_batch", "maximize")


def config_for(settings: Mapping[str, Settings]) -> TrainingConfig:
    """A config that gives each parameter its settings.

    The first trainable parameter's are the default, and the others get groups by name. Settings that
    differ only in their `groups` field still get groups of their own.
    """
    members: defaultdict[Settings, list[str]] = defaultdict(list)
    for name, own in settings.items():
        members[own].append(exactly(name))
    first = next((own for own in members if not own.frozen), next(iter(members)))
    base = Settings(first.updater, first.regularization, first.clip, groups=first.groups)
    groups = []
    for own, patterns in members.items():
        changes: dict[str, Any] = {
            field: False if getattr(own, field) is None else getattr(own, field)
            for field in SETTINGS
            if getattr(own, field) != getattr(base, field)
        }
        if own != base:
            changes = {"frozen": True} if own.frozen else changes
            groups.append({"match": patterns, "optional": True, **changes})
    fields = {"regularization": base.regularization, "clip": base.clip, "groups": groups}
    return TrainingConfig.parse({"updater": base.updater, **fields})


def left_behind(config: TrainingConfig) -> dict[str, str]:
    """The parts of a run that no other framework's optimizer has a place for."""
    parts = {
        "plateau": config.plateau and "its further cuts",
        "ema": config.ema and "the moving average",
        "accumulate": config.accumulate > 1 and f"updating once in {config.accumulate} calls",
        "on_nonfinite": config.on_nonfinite == "skip" and "skipping a step with a NaN",
        "skip_spikes": config.skip_spikes and "the guard against spikes",
    }
    return {part: what for part, what in parts.items() if isinstance(what, str)}
