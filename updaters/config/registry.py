"""Maps the `type` in a config to its class."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from updaters.errors import ConfigError, brief, suggest, warn

if TYPE_CHECKING:
    from updaters.config.base import Tagged

T = TypeVar("T", bound="type[Tagged]")

_types: defaultdict[str, dict[str, Any]] = defaultdict(dict)
_shadowed: dict[tuple[str, str], Any] = {}  # our types whose names a user's have taken
_own: ContextVar[Collection[str] | None] = ContextVar("own types", default=None)

ADDED = {
    "AdaptiveClip": "threshold",
    "NorMuon": None,
    "Prodigy": "initial_estimate",
    "RowWiseAdagrad": "epsilon",
    "SOAP": "precondition_every",
    "StableAdamW": "beta2",
    "Yogi": None,
}
"""Names that a user's type may have had before ours did.

Each has a field that tells ours apart in a file of format 2, or None if no such file holds ours.
"""


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("updaters.")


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
        if name.lower() == cls.__name__.lower() and name in ADDED and is_built_in(taken):
            warn(f"updaters now has a {name} of its own. In this process, configs get yours.")
            _shadowed[cls._family, name] = _types[cls._family].pop(name)
        elif name.lower() == cls.__name__.lower() and not redefined:
            raise ConfigError(
                f"the {cls._family} type {name!r} is already registered by {taken.__module__}. "
                "Saved runs rely on its meaning: give the class another name."
            )
    _types[cls._family][cls.__name__] = cls
    return cls


@contextmanager
def with_own(names: Collection[str] | None) -> Iterator[None]:
    """While a checkpoint is read, take these names for the user's types, and all others for ours."""
    token = _own.set(names)
    try:
        yield
    finally:
        _own.reset(token)


def types_of(family: str) -> dict[str, Any]:
    if (own := _own.get()) is None:
        return dict(_types[family])
    ours = {name: cls for (kind, name), cls in _shadowed.items() if kind == family}
    known = _types[family] | {name: cls for name, cls in ours.items() if name not in own}
    return {name: cls for name, cls in known.items() if not (name in own and is_built_in(cls))}


def unregistered(own: Collection[str]) -> list[str]:
    """The names among `own` that the user has not registered in this process."""
    theirs = {x for known in _types.values() for x, cls in known.items() if not is_built_in(cls)}
    return [name for name in own if name not in theirs]


def look_up(family: str, tag: object) -> Any:
    known = types_of(family)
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
            raise ConfigError(
                f"{tag!r} could mean 'Polynomial', the decay that Caffe and others call poly, or "
                "DL4J's 'Poly', which rises. Write one of the two."
            )
        if name:
            return known[name]
    raise ConfigError(
        f"{brief(tag)} is not a registered {family} type. {suggest(tag, known)} "
        "A type of your own must be registered first, with @updaters.register."
    )
