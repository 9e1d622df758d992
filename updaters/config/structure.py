"""What a config may know of a parameter beyond its name: its role, its axes and its depth."""

from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field

from updaters.config.base import Config
from updaters.config.fields import Integer, ItemByItem, OneOrMany
from updaters.errors import ConfigError

Role = Literal["matrix", "embedding", "head", "router", "bias", "norm", "other"]
ROLES: tuple[str, ...] = get_args(Role)


class Axes(NamedTuple):
    """What a parameter's axes mean. Those that are in neither list are its inputs."""

    outputs: tuple[int, ...] = (0,)
    """The axes that index the layer's output units."""
    stacked: tuple[int, ...] = ()
    """The axes that index separate parameters, such as experts or the layers under `scan`."""

    def inputs(self, ndim: int) -> tuple[int, ...]:
        return tuple(x for x in range(ndim) if x not in self.outputs and x not in self.stacked)

    def within_a_unit(self, ndim: int) -> tuple[int, ...]:
        """The axes that one unit's weights run along: the inputs, or all of a vector."""
        return self.inputs(ndim) or tuple(x for x in range(ndim) if x not in self.stacked)

    def ndim(self, ndim: int) -> int:
        """The ndim that a group selects by. Outputs alone, as in a bias for each head, count as a vector."""
        own = ndim - len(self.stacked)
        return 1 if own > 1 and own == len(self.outputs) else own


FIRST_AXIS = Axes()


class Structure(NamedTuple):
    """A parameter's place in its model."""

    role: str | None = None
    """None in a run that an earlier release began, which goes on with its outputs on axis 0."""
    axes: Axes = FIRST_AXIS
    depth: int | None = None
    """How many layers lie between it and the head, if that can be told."""
    is_stated: bool = False
    """Whether the user gave its role."""


_Numbers = Annotated[tuple[Integer, ...], ItemByItem, OneOrMany]


class GivenAxes(Config):
    """What the axes of a group's parameters mean, in place of what was found."""

    _example = '{"outputs": [-1], "stacked": [0]}'

    outputs: Annotated[_Numbers, Field(min_length=1)] | None = None
    """The axes along which the layer's units lie."""
    stacked: _Numbers | None = None
    """The axes along which separate parameters lie, such as experts or the layers under scan."""

    def applied(self, found: Axes, ndim: int) -> Axes:
        """The `found` axes, overridden by these.

        If only `stacked` is given and it covers the found outputs, the first other axis is the output.
        """
        for axis in (*(self.outputs or ()), *(self.stacked or ())):
            if not -ndim <= axis < ndim:
                raise ConfigError(f"it has {ndim} axes, so there is no axis {axis}.")
        outputs, stacked = (
            None if given is None else tuple(sorted({x % ndim for x in given}))
            for given in (self.outputs, self.stacked)
        )
        if stacked is None:
            stacked = tuple(x for x in found.stacked if x not in (outputs or ()))
        if outputs is None:
            free = [x for x in range(ndim) if x not in stacked]
            outputs = tuple(x for x in found.outputs if x in free) or tuple(free[:1])
        if both := set(outputs) & set(stacked):
            raise ConfigError(f"the axis {min(both)} cannot be both an output and stacked.")
        return Axes(outputs, stacked)
