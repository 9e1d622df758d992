"""Field types that configs share: numbers with their ranges, choices and nested configs."""

import math
import numbers
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema

from updaters.config.base import Config, coerce
from updaters.errors import ConfigError, brief


def to_number(value: Any) -> float:
    """A float from a number, or from text that spells one, such as "1e-3"."""
    if not isinstance(value, bool | np.bool_):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
    raise ConfigError(f"expected a number, got {brief(value)}.")


def to_whole_number(value: Any, where: str = "", least: float = -math.inf) -> int:
    prefix = f"{where}: " if where else ""
    try:
        number = to_number(value)
    except ConfigError:
        number = math.nan
    if not number.is_integer() or not least <= number or abs(number) > 2**53:
        bounds = f" from {least}" if math.isfinite(least) else ""
        raise ConfigError(f"{prefix}expected a whole number{bounds}, got {brief(value)}.")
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
    return value if isinstance(value, list | tuple) else [value]


AnyCase = BeforeValidator(_lower_case)
OneOrMany = BeforeValidator(as_list)
_Numeric = BeforeValidator(to_number)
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
Decay = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False), _Numeric]
Integer = Annotated[int, _Whole]
Count = Annotated[int, Field(ge=0), _Whole]
PositiveCount = Annotated[int, Field(ge=1), _Whole]
