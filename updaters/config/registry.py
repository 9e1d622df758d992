"""Maps the `type` in a config to its class."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, TypeVar

from updaters.errors import ConfigError, brief, suggest, warn

if TYPE_CHECKING:
    from updaters.config.base import Tagged

T = TypeVar("T", bound="type[Tagged]")

_types: defaultdict[str, dict[str, Any]] = defaultdict(dict)
_later: set[object] = set()


def register(cls: T) -> T:
    """Make a rule or a schedule known by its class name, to `parse` and to checkpoints."""
    if not isinstance(cls, type) or not hasattr(cls, "_family"):
        raise ConfigError(
            f"register expects a subclass of UpdaterConfig or Schedule, got {brief(cls)}."
        )
    if cls.__abstractmethods__:
        raise ConfigError(f"{cls.__name__} must define {', '.join(cls.__abstractmethods__)}.")
    for name, taken in list(_types[cls._family].items()):
        # Running a notebook cell again defines the same class anew.
        redefined = (taken.__module__, taken.__qualname__) == (cls.__module__, cls.__qualname__)
        if name.lower() == cls.__name__.lower() and taken in _later:
            warn(f"updaters now has a {name} of its own. In this process, configs get yours.")
            del _types[cls._family][name]
        elif name.lower() == cls.__name__.lower() and not redefined:
            raise ConfigError(
                f"the {cls._family} type {name!r} is already registered by {taken.__module__}. "
                "Saved runs rely on its meaning: give the class another name."
            )
    _types[cls._family][cls.__name__] = cls
    return cls


def register_later(cls: T) -> T:
    """For a type that the first release lacked. A user's class may have its name, and then wins."""
    _later.add(cls)
    return register(cls)


def types_of(family: str) -> dict[str, Any]:
    return dict(_types[family])


def unregistered(data: object) -> set[str]:
    """The types in a config's data that no family knows."""
    if isinstance(data, dict):
        tag = data.get("type")
        unknown = isinstance(tag, str) and not any(tag in known for known in _types.values())
        return unregistered(list(data.values())) | ({str(tag)} if unknown else set())
    return set().union(*map(unregistered, data)) if isinstance(data, list) else set()


def look_up(family: str, tag: object) -> Any:
    known = _types[family]
    if isinstance(tag, str):
        if tag in known:
            return known[tag]
        by_lower_case = {name.lower(): name for name in known}
        name, twin = by_lower_case.get(tag.lower()), by_lower_case.get(f"torch{tag.lower()}")
        if name and twin:
            raise ConfigError(
                f"{tag!r} could mean {name!r} (DL4J's) or {twin!r} (torch's), whose defaults or "
                "maths differ. Write one of the two."
            )
        if name == "Poly":
            warn(
                f"{tag!r} is read as DL4J's Poly, which rises. For the decay that others call poly, "
                'use the type "Polynomial". If you do mean DL4J\'s, write "Poly".'
            )
        if name:
            return known[name]
    raise ConfigError(
        f"{brief(tag)} is not a registered {family} type. {suggest(tag, known)} "
        "A type of your own must be registered first, with @updaters.register."
    )
