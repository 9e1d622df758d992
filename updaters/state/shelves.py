"""Which flat buffer holds each of a parameter's arrays. There is one for each kind and dtype."""

from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import NamedTuple

from updaters.arrays import BYTE, FLOAT16, FLOAT64, DType, float_dtype, is_float, widened
from updaters.config.slots import starts_at_weights
from updaters.config.training import TrainingConfig, stored_as
from updaters.errors import LayoutError
from updaters.state.catalog import Catalog

# The further kinds, which hold one value for each weight that is being trained.
PER_WEIGHT = ("master", "average", "accumulator")
KINDS = ("params", "state", *PER_WEIGHT)


class Spot(NamedTuple):
    buffer: str
    start: int
    """In the whole buffer, however much of it this process holds."""


def kind_of(buffer: str) -> str:
    return buffer.partition("/")[0]


class Shelves:
    """`omitted` parameters have no place for their weights, as in some checkpoints."""

    def __init__(
        self, catalog: Catalog, dtypes: Mapping[str, DType], omitted: Collection[str] = ()
    ) -> None:
        self.dtypes = {name: dtypes[name] for name in catalog}
        known = cache(partial(kinds_of, catalog.config))
        each = {
            name: known(self.dtypes[name], x.settings.state_dtype) for name, x in catalog.items()
        }
        self.dtype = next(iter(found)) if len(found := set(self.dtypes.values())) == 1 else None
        """That of all the parameters, if they have one."""
        first = each[next((name for name, x in catalog.items() if not x.idle), next(iter(each)))]
        self.is_plain = (
            self.dtype is not None
            and is_float(self.dtype)
            and not (catalog.dormant or omitted)
            and is_float(first["state"])
            and ("master" in first or self.dtype.itemsize > 2)
            and all(each[name] == first for name, x in catalog.items() if not x.idle)
        )
        """Whether there is one buffer of each kind, so that a file need not name them by parameter."""

        wanted: dict[str, dict[str, DType]] = {}
        in_use: dict[str, set[DType]] = {kind: set() for kind in KINDS}
        for name, entry in catalog.items():
            kinds = each[name]
            if kinds["params"] == FLOAT16 and "master" not in kinds and not entry.idle:
                raise LayoutError(
                    f"{name!r} is float16, whose range is too small to train without a master. "
                    'Use bfloat16, or take "master_weights": false out of the config.'
                )
            is_narrowed = (kinds["params"], kinds["state"]) == (FLOAT64, BYTE) and entry.slots
            if is_narrowed and starts_at_weights(entry.updater) and not stored_as(catalog.config):
                raise LayoutError(
                    f"{name!r} is float64, and 8-bit state would round {entry.updater.type}'s copy of "
                    'it to float32. Use float32 weights, or take "state_dtype" out of the config.'
                )
            wanted[name] = {"params": kinds["params"]} if entry.idle else dict(kinds)
            if name in omitted:
                del wanted[name]["params"]
            for kind, dtype in wanted[name].items():
                in_use[kind].add(dtype)

        self.sizes: dict[str, tuple[DType, int]] = {}
        """The dtype and the whole length of each buffer."""
        if self.is_plain:  # it has these even where they are empty
            self.sizes = {kind: (dtype, 0) for kind, dtype in first.items()}
        self.spots: dict[str, dict[str, Spot]] = {}
        for name, entry in catalog.items():
            self.spots[name] = {}
            for kind, dtype in wanted[name].items():
                buffer = kind if len(in_use[kind]) == 1 else f"{kind}/{dtype.name}"
                start = self.sizes.get(buffer, (dtype, 0))[1]
                size = (
                    entry.state.stop - entry.state.start if kind == "state" else entry.geometry.size
                )
                self.spots[name][kind] = Spot(buffer, start)
                self.sizes[buffer] = dtype, start + size


def kinds_of(config: TrainingConfig, dtype: DType, state: str | None) -> dict[str, DType]:
    """The arrays of a parameter that is being trained."""
    wide = widened(dtype)
    needed = (
        dtype != wide and config.master_weights,
        config.ema is not None,
        config.accumulate > 1,
    )
    return {
        "params": dtype,
        "state": wide if state is None else BYTE if state == "8bit" else float_dtype(state),
        **{kind: wide for kind, is_needed in zip(PER_WEIGHT, needed, strict=True) if is_needed},
    }
