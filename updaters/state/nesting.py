"""Models as people write them: nested mappings and lists, which give dotted names."""

from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from updaters.errors import LayoutError, UpdatersError, brief
from updaters.step.sparse import SparseRows

Nested: TypeAlias = Mapping[str, Any] | list[Any] | tuple[Any, ...]
MAX_DEPTH = 32


def is_branch(value: object, depth: int = 0) -> bool:
    """A list of numbers is one value. A list that holds an array or a mapping is a branch."""
    if isinstance(value, list | tuple):
        first = next((item for item in value if item is not None), None)
        has_arrays = any(getattr(x, "ndim", 0) or isinstance(x, SparseRows) for x in value)
        return has_arrays or depth > MAX_DEPTH or is_branch(first, depth + 1)
    return type(value) is not np.ndarray and isinstance(value, Mapping)


def dotted(
    tree: Any, error: type[UpdatersError] = LayoutError, known: Container[str] = ()
) -> dict[Any, Any]:
    """The leaves by name. A key of the top level that leads to a leaf is left as it is.

    A list under a `known` parameter's name is a leaf, whatever it holds.
    """
    leaves: dict[Any, Any] = {}

    def walk(branch: Any, path: tuple[str, ...]) -> None:
        if len(path) > MAX_DEPTH:
            raise error(f"{brief(path[0])} nests deeper than {MAX_DEPTH} levels, or holds itself.")
        items: Iterator[tuple[Any, Any]] = iter(
            branch.items() if isinstance(branch, Mapping) else enumerate(branch)
        )
        for key, value in items:
            if value is None and not isinstance(branch, Mapping):
                continue  # it keeps the place of a layer without parameters
            nests = is_branch(value)
            if (nests or path) and not isinstance(key, str | int):
                raise error(f"expected text or a number as a key, got {brief(key)}.")
            if nests and (isinstance(value, Mapping) or ".".join((*path, str(key))) not in known):
                walk(value, (*path, str(key)))
                continue
            name = ".".join((*path, str(key))) if path or not isinstance(branch, Mapping) else key
            if name in leaves:
                raise error(f"two values get the dotted name {name!r}. Rename one.")
            leaves[name] = value

    if not is_branch(tree):
        raise error(
            f"expected a mapping by name, or a list of arrays or of mappings, got {brief(tree)}."
        )
    walk(tree, ())
    return leaves
