"""Field types that configs share: numbers with their ranges, choices and nested configs."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)

from updaters.config.base import Config, coerce
from updaters.config.problems import Problem, explain, invalid
from updaters.config.text import in_builtins
from updaters.config.traced import as_traced
from updaters.errors import MOST_LISTED, ConfigError, brief


def to_number(value: Any) -> float:
    """A float from a number, or from text that spells one, such as "1e-3"."""
    if not isinstance(value, bool | np.bool_):
        try:
            return float(value.detach() if hasattr(value, "detach") else value)  # or torch warns
        except (TypeError, ValueError, OverflowError):
            pass
    raise ConfigError(f"expected a number, got {brief(value)}.")


def to_field(value: Any, validate: Callable[[float], float]) -> float:
    """A float field's value. A JAX scalar is kept, and is validated if its value is known."""
    if (traced := as_traced(value)) is None:
        return validate(to_number(value))
    if traced.is_known:
        validate(float(traced))
    return traced


def to_whole_number(value: Any, where: str = "", least: float = -math.inf) -> int:
    prefix = f"{where}: " if where else ""
    try:
        number = to_number(value)
    except ConfigError:
        number = math.nan
    if not number.is_integer() or not least <= number or abs(number) > 2**53:
        bounds = f" from {least}" if math.isfinite(least) else ""
        hint = " Only float fields can be traced." * (as_traced(value) is not None)
        raise ConfigError(f"{prefix}expected a whole number{bounds}, got {brief(value)}.{hint}")
    return int(value) if isinstance(value, numbers.Integral) else int(number)


def nested(kind: type[Config]) -> PlainValidator:
    """Marks a field that holds another config."""
    return PlainValidator(lambda value: coerce(kind, value))


def refers_to(kind: str) -> WithJsonSchema:
    """Marks a field's schema as that of `kind`; `schema.py` resolves the mark."""
    return WithJsonSchema({"x-kind": kind})


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def as_list(value: object) -> list[Any] | tuple[Any, ...]:
    return given if isinstance(given := in_builtins(value), list | tuple) else [given]


def _item_by_item(value: Any, validate: Callable[[Any], Any]) -> Any:
    """pydantic would word every fault of a long list, though only the first few are shown."""
    if not isinstance(value, list | tuple | dict) or len(value) < 2:
        return validate(value)
    by_key = isinstance(value, dict)
    items, parts, problems = [*(value.items() if isinstance(value, dict) else value)], [], []
    # Plain values go in batches, for speed. Containers go singly, as each may hold many faults.
    size = 1 if not by_key and any(isinstance(x, Mapping) for x in items) else MOST_LISTED
    for start in range(0, len(items), size):
        batch = items[start : start + size]
        try:
            parts.append(validate(dict(batch) if by_key else batch))
        except ValidationError as error:
            for path, message in explain(error, "the list", ()):
                shifted = (path[0] + start, *path[1:]) if path and not by_key else path  # type: ignore[operator]
                problems.append(Problem(shifted, message))
        if len(problems) > MOST_LISTED:
            break
    if problems:
        raise invalid(problems)
    if by_key:
        return {key: item for part in parts for key, item in part.items()}
    return tuple(item for part in parts for item in part)


ItemByItem = WrapValidator(_item_by_item)
AnyCase = BeforeValidator(_lower_case)
OneOrMany = BeforeValidator(as_list)
_Numeric = WrapValidator(to_field)
_Whole = BeforeValidator(lambda value: to_whole_number(value))

AnyFloat = Annotated[
    float,
    _Numeric,
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["Infinity", "-Infinity", "NaN"]}]}),
]
Finite = Annotated[float, Field(allow_inf_nan=False), _Numeric]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Numeric]
NonPositive = Annotated[float, Field(le=0, allow_inf_nan=False), _Numeric]
Limit = Annotated[
    float,
    Field(ge=0),
    _Numeric,
    WithJsonSchema({"anyOf": [{"type": "number", "minimum": 0}, {"const": "Infinity"}]}),
]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), _Numeric]
PositiveShare = Annotated[float, Field(gt=0, le=1), _Numeric]
PositiveDecay = Annotated[float, Field(gt=0, lt=1), _Numeric]
Decay = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False), _Numeric]
Integer = Annotated[int, _Whole]
Count = Annotated[int, Field(ge=0), _Whole]
PositiveCount = Annotated[int, Field(ge=1), _Whole]
