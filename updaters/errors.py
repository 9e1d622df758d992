"""The errors that the library raises, and the wording that they share."""

import importlib
import re
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice, takewhile, zip_longest
from operator import eq
from types import ModuleType

from updaters.urls import without_secrets

MOST_LISTED = 50
_LONGEST_LIST = 400  # characters of choices


class UpdatersError(Exception):
    """The base of every error that this library raises on purpose."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(x) if isinstance(x, str) else x for x in arguments))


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
    """The result is right, but something is slower than it could be, or worth knowing."""


def warn(message: str) -> None:
    warnings.warn(without_secrets(message), UpdatersWarning, stacklevel=3)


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
    return shortener.repr(without_secrets(value) if isinstance(value, str) else value)


def printable(text: str) -> str:
    """With newlines, terminal codes and the like spelled out, and without a URL's secrets."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in without_secrets(text))


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the one choice that was surely meant, or else lists them."""
    choices, given = list(choices), str(word)[:200]
    for is_meant in (_differs_in_form, _is_mistyped, _differs_in_prefix):
        if len(meant := [x for x in choices if is_meant(given, x)]) == 1:
            return f"Did you mean {meant[0]!r}?"
        if meant:
            break
    lengths = accumulate(map(len, choices))
    shown = max(sum(1 for _ in takewhile(lambda total: total <= _LONGEST_LIST, lengths)), 1)
    rest = f", and {len(choices) - shown} more" * (len(choices) > shown)
    return f"Expected one of: {', '.join(map(repr, choices[:shown]))}{rest}." if choices else ""


def _letters(word: str) -> str:
    return re.sub(r"[-_. /]", "", word.lower())


def _differs_in_form(given: str, choice: str) -> bool:
    """In letter case, separators or a doubled letter."""
    first, second = (re.sub(r"([a-z])\1+", r"\1", _letters(x)) for x in (given, choice))
    return first == second


def _is_mistyped(given: str, choice: str) -> bool:
    """By one slip in one word. Another number, first letter or short ending makes a new name."""
    words = zip_longest(*(re.split("[._]", x.lower()) for x in (given, choice)), fillvalue="")
    if len(differing := [*islice((pair for pair in words if pair[0] != pair[1]), 2)]) != 1:
        return False
    first, second = differing[0]
    start = _shared_start(first, second)
    end = _shared_start(first[start:][::-1], second[start:][::-1])
    wrong, right = first[start : len(first) - end], second[start : len(second) - end]
    is_swap = len(wrong) == 2 and wrong == right[::-1]
    is_slip = max(len(wrong), len(right)) == 1 and (
        end or (len(second) > 4 and not (wrong and right))
    )
    return bool(start and len(second) > 3 and (is_swap or is_slip) and (wrong + right).isalpha())


def _shared_start(first: str, second: str) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _differs_in_prefix(given: str, choice: str) -> bool:
    """As when a wrapper puts "module." before each name."""
    return given.endswith(f".{choice}") or choice.endswith(f".{given}")


def joined(parts: Iterable[str]) -> str:
    return ", ".join(_capped(list(parts)))


def listed(names: Iterable[str]) -> str:
    return joined(map(repr, names))


def bullets(lines: Sequence[str]) -> str:
    return "".join(f"\n  - {line}" for line in _capped(lines))


def _capped(items: Sequence[str]) -> list[str]:
    hidden = len(items) - MOST_LISTED
    return [*items[:MOST_LISTED], *([f"and {hidden} more"] if hidden > 0 else [])]
