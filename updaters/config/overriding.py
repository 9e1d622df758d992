"""Changes values deep in a config, by their paths."""

import re
from collections.abc import Mapping
from typing import Any

from updaters.config import registry, text
from updaters.config.base import Config, Tagged, family_of, fields_of
from updaters.config.plateau import Plateau
from updaters.errors import ConfigError, brief


class _Fields(dict[str, Any]):
    """A config's, while they are changed."""

    def __init__(self, config: Config) -> None:
        super().__init__(fields_of(config))
        self.kind, self._given = type(config), {"learning_rate"}
        if isinstance(config, Tagged):
            self["type"] = config.type

    def put(self, name: str, value: object) -> None:
        """Under another type, a field that only had its default gets the new one's. The rate stays."""
        if name == "type" and issubclass(self.kind, Tagged):
            old, self.kind = self.kind, registry.look_up(family_of(self.kind), value)
            for other, field in old.model_fields.items():
                stays = other in self._given and other in self.kind.model_fields
                if not stays and self.get(other) == field.get_default():
                    self.pop(other, None)
        is_new_metric = self.kind is Plateau and name == "monitor" and value != self[name]
        if is_new_metric and "minimize" not in self._given:
            self.pop("minimize", None)  # that was the old metric's direction
        self._given.add(name)
        self[name] = value


def overridden(config: Config, changes: Mapping[str, Any]) -> Any:
    """The config's data with the changes made in turn. It has yet to be validated."""
    if not isinstance(changes, Mapping):
        raise ConfigError(
            f'expected values by path, as in {{"accumulate": 4}}, got {brief(changes)}.'
        )
    data = _Fields(config)
    for path, value in changes.items():
        keys = re.sub(r"\[([0-9]+)\]", r".\1", str(path)).split(".")
        try:
            if not all(keys) or len(keys) > text.MAX_DEPTH:
                raise ConfigError('expected names joined by dots, such as "groups.0.frozen".')
            _put(data, keys, value)
        except ConfigError as error:
            raise ConfigError(f"{brief(path)}: {error}") from None
    text.check_limits(data)
    return data


def _put(node: Any, keys: list[str], value: Any) -> None:
    name, *rest = keys
    key: Any = _index(node, name) if isinstance(node, list) else name
    if not rest:
        (node.put if isinstance(node, _Fields) else node.__setitem__)(key, value)
        return
    child = node[key] if isinstance(node, list) else node.get(key)
    if isinstance(child, Config):
        child = _Fields(child)
    elif child is None and rest[0] == "0" and name != "values":  # a Map's keys are steps
        child = []
    elif child is None or (isinstance(child, Mapping) and not isinstance(child, _Fields)):
        child = {str(x): item for x, item in (child or {}).items()}
    elif text.is_sequence(child):
        child = list(child)
    elif not isinstance(child, _Fields):
        raise ConfigError(
            f"{brief(name)} is {brief(child)} here, which has no {brief(rest[0])}. "
            f"Set {brief(name)} as a whole."
        )
    node[key] = child
    _put(child, rest, value)


def _index(items: list[Any], key: str) -> int:
    """The one past the end adds an item."""
    if not re.fullmatch("[0-9]{1,9}", key) or int(key) > len(items):
        raise ConfigError(
            f"expected an index from 0 to {len(items)}, where the last adds an item, got {brief(key)}."
        )
    if int(key) == len(items):
        items.append(None)
    return int(key)
