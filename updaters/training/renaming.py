"""Finds each parameter's old name in a rebuild, by `rename`'s names, layers and patterns."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from updaters.config.fields import as_list
from updaters.errors import LayoutError, brief, bullets, listed, suggest
from updaters.state.layout import Layout
from updaters.state.parameter import layer_of

_MOST_STARS, _MOST_CANDIDATES = 4, 64


class Renaming:
    """The `rename` argument of a rebuild, which maps old names, layers and patterns to new ones.

    In a pattern, each `*` stands for the same text on both sides. Patterns apply one after another,
    and each may have several targets. Of all the names that result, a parameter gets the one that the
    new model has.
    """

    def __init__(self, rename: Any, old: Layout) -> None:
        if not isinstance(rename := {} if rename is None else rename, Mapping):
            raise LayoutError("rename and rows are mappings by name, such as {'old.w': 'new.w'}.")
        self._old, layers = old, set(old.layers)
        self._exact: dict[str, list[str]] = {}
        self._patterns: dict[str, tuple[re.Pattern[str], list[str]]] = {}
        for key, value in rename.items():
            targets = [*as_list(value)]
            if not (targets and all(isinstance(x, str) for x in (key, *targets))):
                raise LayoutError(f"rename: expected names as text, got {brief({key: value})}.")
            stars = key.count("*")
            if not stars or key in old or key in layers:
                self._exact[str(old.aliases.get(key, key))] = targets
            elif {x.count("*") for x in targets} != {stars} or stars > _MOST_STARS:
                raise LayoutError(
                    f"rename: {key!r} and what it becomes need the same number of *, up to {_MOST_STARS}."
                )
            else:
                self._patterns[key] = re.compile(re.escape(key).replace(r"\*", "(.*?)")), targets
        self._used: set[str] = set()

    def candidates(self, name: str) -> list[str]:
        """What a name may become, the most rewritten first."""
        if name in self._exact:
            self._used.add(name)
            return self._exact[name]
        layer = layer_of(name)
        found = [x + name.removeprefix(layer) for x in self._exact.get(layer, [layer])]
        self._used.add(layer)
        for key, (pattern, targets) in self._patterns.items():
            new = []
            for each in found:
                if match := pattern.fullmatch(each) or pattern.fullmatch(layer_of(each)):
                    self._used.add(key)
                    new += [_filled(x, match.groups()) + each[match.end() :] for x in targets]
            found = [*dict.fromkeys(new + found)][:_MOST_CANDIDATES]
        return found

    def sources(
        self, names: Collection[str], aliases: Mapping[str, str], buffers: Iterable[str]
    ) -> dict[str, str]:
        """The old name of each of the new model's `names` that has one."""
        stayed, taken, faults = {}, dict[str, str](), list[str]()

        def hint(name: str, known: Iterable[str]) -> str:
            return suggest(name, known) if len(faults) < 5 else ""  # each is a pass over all names

        for name in self._old:
            options = [aliases.get(x, x) if x != name else x for x in self.candidates(name)]
            target = next((x for x in options if x in names), options[0])
            if target == name and name not in self._exact:
                stayed[name] = name
            elif target not in names:
                faults.append(f"rename: the new model has no {target!r}. {hint(target, names)}")
            elif taken.setdefault(target, name) != name:
                faults.append(f"rename: {listed([taken[target], name])} both become {target!r}.")
        for name in buffers:
            self.candidates(name)
        unused = [x for x in (*self._exact, *self._patterns) if x not in self._used]
        layers = set(self._old.layers)
        faults[:0] = [
            f"rename: the old model has no {x!r}. {hint(x, self._old)}"
            for x in unused
            if x not in layers
        ]
        if faults:
            raise LayoutError(f"cannot rebuild:{bullets(faults)}")
        sources = stayed | taken
        return {name: sources[name] for name in names if name in sources}


def _filled(target: str, texts: Iterable[str]) -> str:
    first, *others = target.split("*")
    return first + "".join(text + rest for text, rest in zip(texts, others, strict=True))
