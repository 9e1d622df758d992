"""The base of every config: frozen, strict about its fields, equal by value, JSON both ways."""

import builtins
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Never, Self, TypeAlias, TypeVar

from pydantic import ConfigDict, ValidationError, model_serializer

from updaters.config import dl4j_json, registry, text
from updaters.config.describing import Described
from updaters.config.problems import Problem, explain, invalid, located
from updaters.errors import MOST_LISTED, ConfigError, brief, listed, suggest

C = TypeVar("C", bound="Config")
Given: TypeAlias = C | Mapping[str, Any]
"""A config, or its data."""


class Config(Described):
    """An immutable group of settings."""

    # Validators are built on first use, which keeps `import updaters` quick.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    _example: ClassVar[str] = "{}"  # for errors

    def __init__(self, /, *unnamed: Never, **fields: Any) -> None:
        cls = type(self)
        if unnamed:
            raise ConfigError(
                f"{cls.__name__} takes its fields by name: {listed(cls.model_fields)}."
            )
        problems: list[Problem] = []
        if len(fields) > len(cls.model_fields) + MOST_LISTED:  # drop what would not be shown
            unknown = [name for name in fields if name not in cls.model_fields][: MOST_LISTED + 1]
            fields = {
                name: fields[name] for name in (*cls.model_fields, *unknown) if name in fields
            }
        fields = cls._prepare({name: text.in_builtins(x) for name, x in fields.items()}, problems)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            problems += explain(error, cls.__name__, cls.model_fields)
        if problems:
            raise invalid(problems, cls.__name__)

    @classmethod
    def _prepare(cls, fields: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
        """Rewrite raw fields, and note faults that no single field's validator can see."""
        return fields

    @classmethod
    def parse(cls, source: "str | bytes | Mapping[str, Any] | Config") -> Self:
        """Read JSON text or a mapping, in our form or in DL4J's."""
        with located(cls.__name__):
            if isinstance(source, os.PathLike) or (
                isinstance(source, str) and text.is_file_name(source)
            ):
                raise ConfigError(
                    f"got the file name {brief(source)}. Read it with {cls.__name__}.load."
                )
            data = text.read_json(source) if isinstance(source, str | bytes) else source
            return cls._from_data(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a JSON, TOML or YAML file."""
        with located(os.fspath(path)):
            return cls._from_data(text.read_file(path))

    @classmethod
    def _from_data(cls, data: object) -> Self:
        text.check_limits(data)
        try:
            return cls._coerce(data)
        except ConfigError as error:
            from updaters.config.foreign import refusal

            raise refusal(data, cls, cls._example) or error from None

    @classmethod
    def _coerce(cls, value: object) -> Self:
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise ConfigError(f"expected an object such as {cls._example}, got {brief(value)}.")
        return cls._from_mapping({str(key): value[key] for key in value if key != "$schema"})

    @classmethod
    def _from_mapping(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated like any other."""
        new = type(self)(**{**fields_of(self), **changes})
        # It still knows which values are mere defaults.
        new.model_fields_set.intersection_update({*self.model_fields_set, *changes})
        return new

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with values changed at any depth, by paths such as "updater.learning_rate.peak"."""
        from updaters.config.overriding import overridden

        with located("override"):
            return self._coerce(overridden(self, changes))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data with every field that is not null."""
        return {name: plain(value) for name, value in fields_of(self).items()}

    def to_json(self, *, indent: int | None = None) -> str:
        """Strict JSON: an infinity or a NaN is written as a string."""
        return json.dumps(self.to_dict(), indent=indent, allow_nan=False)

    @model_serializer
    def _serialize(self) -> dict[str, Any]:
        return self.to_dict()

    if not TYPE_CHECKING:  # a checker would take this to allow any attribute

        def __setattr__(self, name, value):
            raise ConfigError(
                f"{type(self).__name__} is frozen. Use .replace({name}=...) for a copy."
            )

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        return vars(self) == vars(other) or self.to_dict() == other.to_dict()  # as for a NaN

    def __hash__(self) -> int:
        # Only those fields that are quick to hash. A NaN's hash would differ between equal configs.
        values = (x for x in vars(self).values() if isinstance(x, int | float | str | Config))
        return hash(
            (type(self).__name__, *(x for x in values if not isinstance(x, float) or x == x))
        )


class Tagged(Config):
    """A config that is one of a family of types, told apart in JSON by `type`."""

    _family: ClassVar[str]

    @property
    def type(self) -> str:
        """The name that JSON knows this type by."""
        return self.__class__.__name__

    @classmethod
    def registered(cls) -> dict[str, builtins.type[Self]]:
        """Every registered type of this kind, by name."""
        known = registry.types_of(cls._family)
        return {name: member for name, member in known.items() if issubclass(member, cls)}

    @classmethod
    def _from_mapping(cls, fields: dict[str, Any]) -> Self:
        if dl4j_json.recognises(fields):
            fields = dl4j_json.read(fields)
        tag = fields.pop("type", cls.__name__ if cls.__name__ in cls.registered() else None)
        if tag is None:
            hint = f"Add it. {suggest('', cls.registered())}"
            raise invalid([Problem(("type",), f"every {cls._family} needs this field. {hint}")])
        try:
            member: builtins.type[Self] = registry.look_up(cls._family, tag)
        except ConfigError as error:
            raise invalid([Problem(("type",), str(error))]) from None
        if not issubclass(member, cls):
            raise invalid([Problem(("type",), f"expected {cls.__name__!r}, got {tag!r}.")])
        return member(**fields)

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type, **super().to_dict()}

    def to_dl4j(self) -> dict[str, Any]:
        """The JSON data that DL4J writes for this, or an error if DL4J has no such thing."""
        return dl4j_json.write(self.to_dict())


class FrozenMap(Mapping[Any, Any]):
    """A mapping that cannot be changed, for a field of a frozen config."""

    def __init__(self, items: Mapping[Any, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def coerce(cls: type[C], value: object) -> C:
    """A config from a value inside another, where text is not JSON and limits have been checked."""
    return cls._coerce(value)


def family_of(cls: type[Tagged]) -> str:
    return cls._family


def fields_of(config: Config) -> dict[str, Any]:
    """A config's fields, without those that are None both now and by default."""
    known = type(config).model_fields
    return {name: x for name, x in config if x is not None or known[name].default is not None}


def tagged_in(value: object) -> Iterator[Tagged]:
    """The rules, schedules and the like in a config, at any depth."""
    if isinstance(value, Tagged):
        yield value
    if isinstance(value, Config):
        value = dict(value)
    for child in (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    ):
        yield from tagged_in(child)


def plain(value: Any) -> Any:
    """A field's value as JSON data."""
    if isinstance(value, float):
        # Adding zero turns -0.0 into 0.0, so that equal configs have the same JSON.
        return value + 0.0 if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Config):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value


def differences(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The path and both values of each field in which two configs' data differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from differences(first.get(key), second.get(key), f"{path}.{key}")
    elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        for index, (one, other) in enumerate(zip(first, second, strict=True)):
            yield from differences(one, other, f"{path}[{index}]")
    elif first != second:
        yield path.removeprefix("."), first, second
