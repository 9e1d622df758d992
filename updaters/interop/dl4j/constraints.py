"""A layer's `constraints` in DL4J's JSON, to and from ours."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from updaters.config.constraints import Constraint, NormConstraint, axes_of_norm
from updaters.config.structure import Axes
from updaters.interop.dl4j.layers import Json

_CLASS = "org.deeplearning4j.nn.conf.constraint.{}Constraint"
_KEYS = {
    "MaxNorm": {"max_norm": "maxNorm", "epsilon": "epsilon"},
    "MinMaxNorm": {"min_norm": "min", "max_norm": "max", "epsilon": "epsilon"},
    "UnitNorm": {},
    "NonNegative": {},
}
_TYPES = {_CLASS.format(name): name for name in _KEYS}


def is_known(written: Json) -> bool:
    """Whether we can apply a DL4J constraint. At a `rate` below 1, DL4J does not do what its manual says."""
    kind = _TYPES.get(written.get("@class", ""))
    has_axes = kind == "NonNegative" or bool(written.get("dimensions"))
    return kind is not None and has_axes and written.get("rate", 1) == 1


def read(layer: Json, key: str, ndim: int) -> Iterator[Constraint]:
    """One parameter's constraints. DL4J applies each twice in a row, and holds a vector as one row."""
    for written in layer.get("constraints") or ():
        if is_known(written) and key in (written.get("params") or ()):
            kind = _TYPES[written["@class"]]
            fields = {ours: written[theirs] for ours, theirs in _KEYS[kind].items()}
            if kind != "NonNegative":
                axes = sorted(written["dimensions"])
                fields["axes"] = [0 for x in axes if x] if ndim == 1 else axes
            yield from [Constraint.parse({"type": kind, **fields})] * 2


def as_dl4j_has_them(
    constraints: Sequence[Constraint], ndim: int, axes: Axes
) -> tuple[Constraint, ...]:
    """The constraints with explicit axes, and each twice. A second time changes a norm only by `epsilon`."""
    pairs: list[Constraint] = []
    is_second = False
    for x in constraints:
        own = x.replace(axes=axes_of_norm(x, ndim, axes)) if isinstance(x, NormConstraint) else x
        if not (is_second := not is_second and pairs[-1:] == [own]):
            pairs += [own, own]
    return tuple(pairs)


def write(by_key: Mapping[str, tuple[int, Sequence[Constraint]]]) -> list[Json]:
    """A layer's `constraints` in JSON, from each parameter's ndim and doubled constraints."""
    keys = defaultdict(list)
    for key, (ndim, constraints) in by_key.items():
        for place, constraint in enumerate(constraints[::2]):
            keys[place, ndim == 1, constraint].append(key)
    written = []
    for (_, is_vector, x), names in sorted(keys.items(), key=lambda item: item[0][0]):
        axes = [*(x.axes or ())] if isinstance(x, NormConstraint) else None
        written.append(
            {
                "@class": _CLASS.format(x.type),
                "dimensions": [len(axes)] if is_vector and axes is not None else axes,
                "epsilon": 1e-6,
                "params": names,
                **{theirs: getattr(x, ours) for ours, theirs in _KEYS[x.type].items()},
                **({"rate": 1.0} if x.type == "MinMaxNorm" else {}),
            }
        )
    return written
