"""Schedules whose length is "auto": filling that in, and refusing to step without it."""

from collections.abc import Mapping
from typing import Any

from updaters.config.base import C, Config, FrozenMap, tagged_in
from updaters.config.fields import to_whole_number
from updaters.config.problems import located
from updaters.config.registry import is_built_in
from updaters.errors import ConfigError

AUTO = "auto"
_LENGTHS = ("total_steps", "steps")


def _auto_field(config: Config) -> str | None:
    fields = vars(config) if is_built_in(type(config)) else {}
    return next((name for name in _LENGTHS if fields.get(name) == AUTO), None)


def is_filled(config: object) -> bool:
    return not any(map(_auto_field, tagged_in(config)))


def check_filled(config: object) -> None:
    for part in tagged_in(config):
        if field := _auto_field(part):
            raise ConfigError(
                f'the {field} of {part.type} is "auto", and nothing has said how long the run is. '
                "Pass config.for_steps(n), with the number of updates, or write that number in."
            )


def filled(config: C, steps: int, epochs: int | None) -> C:
    with located("for_steps"):
        lengths = {
            "iteration": to_whole_number(steps, "steps", least=1),
            "epoch": None if epochs is None else to_whole_number(epochs, "epochs", least=1),
        }
        result: C = _filled(config, lengths)
    return result


def _filled(value: Any, lengths: Mapping[str, int | None]) -> Any:
    """The value with each "auto" filled in. `lengths` has the steps to cover, for each counter."""
    if is_filled(value):
        return value
    if isinstance(value, tuple):
        return tuple(_filled(x, lengths) for x in value)
    if not isinstance(value, Config):
        return FrozenMap({key: _filled(x, lengths) for key, x in value.items()})
    fields, counter = vars(value), vars(value).get("schedule_type", "iteration")
    if "boundaries" in fields:  # each part of a Sequence has the steps up to the next
        starts, whole = (0, *fields["boundaries"]), lengths[counter]
        spans = [
            end and end - start for start, end in zip(starts, (*starts[1:], whole), strict=True)
        ]
        pairs = zip(fields["schedules"], spans, strict=True)
        return value.replace(
            schedules=[_filled(x, {**lengths, counter: span}) for x, span in pairs]
        )
    if (field := _auto_field(value)) is None:
        return value.replace(
            **{x: _filled(y, lengths) for x, y in fields.items() if not is_filled(y)}
        )
    if (length := lengths[counter]) is None:
        raise ConfigError(f"the {type(value).__name__} counts epochs. Pass epochs= too.")
    if (length := length - fields.get("delay_steps", 0)) < 1:
        raise ConfigError(f"the run ends before its {type(value).__name__} begins.")
    return value.replace(**{field: length})
