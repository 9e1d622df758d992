"""Turns JSON, TOML and YAML into plain data, within limits."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from updaters.errors import ConfigError, brief
from updaters.file_kinds import Kind, kind_by

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000

_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels."
_TOML_TEXT = re.compile(  # strings and comments, to their ends or that of the file
    r'''"""(?:[^\\"]|\\.|"(?!""))*+(?:"{3,5})?|"(?:[^\\"\n]|\\.)*+"?|#[^\n]*'''
    r"""|'''(?:[^']|'(?!''))*+(?:'{3,5})?|'[^'\n]*'?""",
    re.DOTALL,
)
_DEEP_TOML_KEY = re.compile(rf"(?:\.[^.=,\n]*+){{{MAX_DEPTH + 1}}}")


def is_file_name(text: str) -> bool:
    return text.lower().endswith((".json", ".toml", ".yaml", ".yml"))


def read_json(text: str | bytes) -> Any:
    return _read(text, "JSON", _json)


def read_file(path: str | os.PathLike[str]) -> Any:
    """The data in a config file. Its suffix names its format; any other means JSON."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}.") from None
    match Path(path).suffix.lower():
        case ".toml":
            return _read(content, "TOML", _toml)
        case ".yaml" | ".yml":
            return _read(content, "YAML", _yaml)
    return read_json(content)


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def in_builtins(value: object) -> Any:
    """Another library's mapping or sequence, such as OmegaConf's, as dicts and lists."""

    def converted(x: object) -> Any:
        if isinstance(x, Mapping):
            return {key: converted(item) for key, item in x.items()}
        return [*map(converted, x)] if is_sequence(x) else x

    if isinstance(value, dict | list | tuple) or not (
        isinstance(value, Mapping) or is_sequence(value)
    ):
        return value
    check_limits(value)
    return converted(value)


def check_limits(data: object) -> None:
    """Count as a tree, so that YAML aliases and cycles cannot multiply the work."""
    level, seen = [data], 0
    for _ in range(MAX_DEPTH + 1):
        children: list[object] = []
        for value in level:
            if isinstance(value, Mapping) or is_sequence(value):
                seen += len(value)
                if seen > MAX_VALUES:
                    raise ConfigError(f"it holds more than the limit of {MAX_VALUES:,} values.")
                children.extend(value.values() if isinstance(value, Mapping) else value)
        if not (level := children):
            return
    raise ConfigError(_TOO_DEEP)


def _read(text: str | bytes, language: str, parse: Callable[[Any], Any]) -> Any:
    if isinstance(text, bytes) and (kind := kind_by(text)) not in (None, Kind.JSON):
        raise ConfigError(f"expected a config, but it looks like {kind}.")
    if len(text) > MAX_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB for a config.")
    try:
        return parse(text)
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except UnicodeError as error:
        raise ConfigError(
            f"it is not UTF-8 text ({error}). If it is a config, save it as UTF-8."
        ) from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"not valid JSON at line {error.lineno}, column {error.colno}, near "
            f"{error.doc[error.pos : error.pos + 20]!r}: {error.msg}. JSON takes straight double "
            "quotes, and no comments or trailing commas; a .yaml or .toml file may have comments."
        ) from None
    except ValueError as error:
        raise ConfigError(f"not valid {language}: {error}") from None


def _refuse_repeats(keys: Iterable[object], where: str = "") -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ConfigError(f"the key {brief(key)} is repeated in one object{where}. Keep one.")
        seen.add(key)


def _json(text: str | bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    return json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=unique)


def _toml(content: bytes) -> Any:
    import tomllib

    text = content.decode("utf-8-sig")
    if _DEEP_TOML_KEY.search(_TOML_TEXT.sub("", text)):  # tomllib's cost grows with its square
        raise ConfigError(_TOO_DEEP)
    return tomllib.loads(text)


def _yaml(content: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """A safe loader that refuses repeated keys, and limits `<<` merges."""

        merged = 0

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            _refuse_repeats(keys, f" at line {node.start_mark.line + 1}")
            return node

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            # `<<` merges are expanded while loading, before `check_limits` could see them.
            super().flatten_mapping(node)
            self.merged += len(node.value)
            if self.merged > MAX_VALUES:
                raise ConfigError(f"its merges expand past the limit of {MAX_VALUES:,} values.")

    try:
        return yaml.load(content, Loader)
    except yaml.YAMLError as error:
        hint = "\nPut a pattern that starts with * in quotes." if "alias" in str(error) else ""
        raise ValueError(f"{error}{hint}") from None
    except (LookupError, AttributeError, TypeError, OverflowError) as error:
        raise ValueError(f"a value does not fit its tag, such as !!int ({error!r}).") from None
