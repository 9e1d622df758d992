"""The errors that the library raises, and the wording that they share."""

import difflib
import importlib
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType

MOST_LISTED = 50


class UpdatersError(Exception):
    """The base of every error that this library raises on purpose."""


class ConfigError(UpdatersError, ValueError):
    """A config or an argument is invalid."""


class LayoutError(UpdatersError, ValueError):
    """Parameters or buffers do not have the names, shapes, dtypes or memory that are needed."""


class GradientError(UpdatersError, ValueError):
    """A step's gradients were refused. Nothing has changed."""


class CheckpointError(UpdatersError):
    """A checkpoint cannot be written, read or restored."""


class DamagedCheckpointError(CheckpointError):
    """The bytes on disk are not the ones that were saved."""


class MissingExtraError(UpdatersError, ImportError):
    """An optional dependency is not installed."""


class UpdatersWarning(UserWarning):
    """Something was not carried over exactly, or a damaged checkpoint was passed over."""


def warn(message: str) -> None:
    warnings.warn(message, UpdatersWarning, stacklevel=3)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}, which did not import ({error}). "
            f'Install it from a clone of updaters with: pip install ".[{extra}]"'
        ) from error


def brief(value: object) -> str:
    """A repr that stays short whatever came in."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word)[:200].lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Expected one of: {listed(by_lower_case.values())}." if by_lower_case else ""


def joined(parts: Iterable[str]) -> str:
    return ", ".join(_capped(list(parts)))


def listed(names: Iterable[str]) -> str:
    return joined(map(repr, names))


def bullets(lines: Sequence[str]) -> str:
    return "".join(f"\n  - {line}" for line in _capped(lines))


def _capped(items: Sequence[str]) -> list[str]:
    hidden = len(items) - MOST_LISTED
    return [*items[:MOST_LISTED], *([f"and {hidden} more"] if hidden > 0 else [])]
