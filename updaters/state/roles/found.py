"""The record that each way of reading a model fills in for a parameter."""

import math
from dataclasses import dataclass

from updaters.arrays import Shape
from updaters.config.structure import Axes

Path = tuple[str, ...]

_MOST_PARTS = 32  # a longer name's first parts count as one
_MOST_COLOURS = 4  # red, green, blue and alpha


@dataclass
class Found:
    """What is known so far of one parameter."""

    name: str
    path: Path
    """The parts of its layer's name, in lower case."""
    leaf: str
    shape: Shape
    role: str = "other"
    outputs: tuple[int, ...] = (0,)
    stacked: tuple[int, ...] = ()
    layers: int = 0
    """How many layers are stacked in it, if any."""
    is_expert: bool = False
    depth: int | None = None

    @classmethod
    def of(cls, name: str, shape: Shape) -> "Found":
        *path, leaf = name.lower().rsplit(".", _MOST_PARTS)
        return cls(name, tuple(path), leaf, shape, outputs=(0,) if shape else ())

    @property
    def layer(self) -> str:
        """The last part of its layer's name. A parameter at the top is its own layer."""
        return self.path[-1] if self.path else self.leaf

    @property
    def axes(self) -> Axes:
        return Axes(self.outputs, self.stacked)

    @property
    def own_shape(self) -> Shape:
        return self.shape[len(self.stacked) :]

    @property
    def width(self) -> int:
        """The number of its output features. For an embedding, that is the length of a row."""
        if self.role == "embedding" and len(self.own_shape) == 2:
            return self.shape[-1]
        return math.prod(self.shape[x] for x in self.outputs)

    @property
    def fan_in(self) -> int:
        """The number of its input features. For a convolution, that is its input channels."""
        if not (inputs := self.axes.inputs(len(self.shape))):
            return 0
        has_outputs_last = self.outputs[-1] == len(self.shape) - 1
        return self.shape[inputs[-1 if has_outputs_last else 0]]

    @property
    def reads_pixels(self) -> bool:
        """Whether its inputs are so few that they can be an image's colours."""
        return self.fan_in <= _MOST_COLOURS

    def be(self, role: str, outputs: tuple[int, ...] | None = None) -> None:
        """Set its role and output axes. `outputs` does not count stacked axes, and defaults to all."""
        own = range(len(self.stacked), len(self.shape))
        self.role = role
        self.outputs = tuple(own) if outputs is None else tuple(own[x] for x in outputs)

    def stack(self, layers: int = 0) -> None:
        """Mark its next leading axis as a stack of that many `layers`, or else of experts."""
        self.stacked = (*self.stacked, len(self.stacked))
        self.outputs = tuple(range(len(self.stacked), len(self.shape)))[:1]
        self.layers, self.is_expert = layers or self.layers, self.is_expert or not layers

    def unwrap(self, wrappers: Path) -> None:
        self.path = tuple(x for x in self.path if x not in wrappers)

    def place(self, depth: int | None = None, role: str | None = None) -> None:
        self.depth, self.role = depth, role or self.role


def branches(members: list[Found], at: int) -> dict[str, list[Found]]:
    """Group parameters by the part of their path at index `at`. Shorter paths are left out."""
    found: dict[str, list[Found]] = {}
    for each in members:
        if len(each.path) > at:
            found.setdefault(each.path[at], []).append(each)
    return found


def numbered(part: str) -> tuple[str, int | None]:
    """Split a trailing number off a name: "dense_2" gives ("dense_", 2)."""
    stem = part.rstrip("0123456789")
    return (stem, int(part[len(stem) :][-9:])) if stem != part else (part, None)
