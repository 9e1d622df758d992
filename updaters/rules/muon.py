"""Muon: momentum, orthogonalised by Newton-Schulz steps."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from updaters.arrays import Shape
from updaters.config.fields import AnyCase, Count, ItemByItem, PositiveCount, to_number
from updaters.config.kit import Kit, Shard
from updaters.config.matrix import MatrixRule, axes_for
from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import Mean
from updaters.config.structure import Axes
from updaters.config.updater import Clock, RuleState, Slots, Value
from updaters.errors import ConfigError, LayoutError, brief
from updaters.rules.common import DecoupledDecay, Epsilon, MomentumFactor, Nesterov, decayed
from updaters.rules.newton_schulz import POLAR_EXPRESS, Triple, orthogonalised

_MOST_STEPS = 99
_TRIPLE = {"type": "array", "items": {"type": "number"}, "minItems": 3, "maxItems": 3}


def _coefficients(given: Any) -> Any:
    if isinstance(given, str):
        if given.lower() == "polar_express":
            return given.lower()
    elif hasattr(given, "__len__") and 0 < len(given) <= _MOST_STEPS:
        is_table = all(hasattr(row, "__len__") and not isinstance(row, str) for row in given)
        table = given if is_table else [given]
        if all(len(row) == 3 for row in table):
            rows = tuple(tuple(map(to_number, row)) for row in table)
            if all(math.isfinite(x) for row in rows for x in row):
                return rows if is_table else rows[0]
    raise ConfigError(
        f'expected three finite numbers, a list of such triples, or "polar_express", got {brief(given)}.'
    )


@register
class Muon(MatrixRule):
    """torch's Muon: each matrix steps along its momentum, with all singular values brought near 1."""

    _takes_shards: ClassVar[bool] = True

    learning_rate: LearningRate = 1e-3
    momentum: MomentumFactor = 0.95
    nesterov: Nesterov = True
    weight_decay: DecoupledDecay = 0.1
    epsilon: Epsilon = 1e-7
    ns_steps: Annotated[Count, Field(le=_MOST_STEPS)] = 5
    """How many Newton-Schulz steps to take."""
    ns_coefficients: Annotated[
        Triple | tuple[Triple, ...] | Literal["polar_express"],
        PlainValidator(_coefficients),
        WithJsonSchema(
            {"anyOf": [_TRIPLE, {"type": "array", "items": _TRIPLE}, {"const": "polar_express"}]}
        ),
    ] = (3.4445, -4.775, 2.0315)
    """Those of x, x**3 and x**5: one triple, or one for each step, of which the last repeats."""
    adjust_learning_rate: Annotated[Literal["original", "match_rms_adamw"], AnyCase] = "original"
    """How a matrix's shape scales its rate; match_rms_adamw lets you reuse AdamW's rate."""
    matrices: Annotated[Literal["flatten", "stack"], AnyCase] = "flatten"
    """For more than two axes: one matrix of the outputs by the rest, or each trailing matrix."""
    split: (
        PositiveCount | Annotated[tuple[PositiveCount, ...], Field(min_length=1), ItemByItem] | None
    ) = None
    """Blocks of the outputs that step apart, as in fused QKV: how many, or their sizes, which may repeat."""
    ns_dtype: Annotated[Literal["auto", "bfloat16", "float32", "float64"], AnyCase] = "auto"
    """The dtype of the Newton-Schulz steps. "auto" is bfloat16 on a GPU, and the working dtype on a CPU."""

    def slots(self) -> Slots:
        return {"m": Mean(0)}

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(self._inner_shape(shape)) < 2:
            raise LayoutError(
                f"Muon needs a matrix, got the shape {shape}. "
                'Give it a group with "role": "matrix", and the other parameters another rule.'
            )
        self._blocks(math.prod(shape[x] for x in self._axes_in(len(shape)).outputs))
        return super().slot_shapes(shape)

    def _axes_in(self, ndim: int) -> Axes:
        is_stack = self.matrices == "stack"
        return Axes((ndim - 2,), tuple(range(ndim - 2))) if is_stack else axes_for(self)

    def _blocks(self, rows: int) -> tuple[int, ...]:
        """The sizes that repeat to fill the outputs."""
        split = self.split or 1
        if rows % (split if isinstance(split, int) else sum(split)):
            raise LayoutError(
                f"its {rows} outputs cannot be split as {split}. Change Muon's split."
            )
        return (rows // split,) if isinstance(split, int) else split

    def _update_batch(self, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.m = kit.mix(state.m, g, self.momentum)
        direction = kit.mix(state.m, g, self.momentum) if self.nesterov else state.m
        others = [name for name in vars(state) if name != "m"]
        if kit.shard and not others and (blocks := self._whole_blocks_in(kit.shard)):
            (step,) = self._steps(kit, blocks, direction) if kit.shard.own else (direction,)
        else:
            arrays = direction, *(getattr(state, name) for name in others)
            [(step, *new)] = kit.by_owners([(partial(self._steps, kit, None), arrays)])
            vars(state).update(zip(others, new, strict=True))
        return decayed(step, w, self.weight_decay, self.learning_rate)

    def _whole_blocks_in(self, shard: Shard) -> Sequence[int] | None:
        """The sizes of this rank's blocks, if no rank's part ends inside a matrix or a block."""
        axes = self._axes_in(len(shard.shape))
        blocks = self._blocks(rows := math.prod(shard.shape[x] for x in axes.outputs))
        if shard.axis != axes.outputs[0]:
            return blocks if shard.axis in axes.stacked else None
        unit = rows // shard.shape[shard.axis]
        cuts = [0, *accumulate(blocks * (rows // sum(blocks)))]
        if not {unit * x for x in shard.edges} <= {*cuts}:
            return None
        own = cuts[cuts.index(unit * shard.own.start) : cuts.index(unit * shard.own.stop) + 1]
        return blocks if len(blocks) == 1 or not shard.own else [y - x for x, y in pairwise(own)]

    def _steps(self, kit: Kit, blocks: Sequence[int] | None, *arrays: Value) -> list[Value]:
        """The steps and the new slots, from a batch of directions and of any per-output slots."""
        xp, (shape, axes) = kit.xp, (arrays[0].shape, self._axes_in(arrays[0].ndim - 1))
        order = (0, *(1 + x for x in (*axes.stacked, *axes.outputs, *axes.inputs(len(shape) - 1))))
        blocks = blocks or self._blocks(math.prod(shape[1 + x] for x in axes.outputs))
        moved = [xp.permute_dims(x, order) for x in arrays]
        first_input = 1 + len(axes.stacked) + len(axes.outputs)
        matrices = [
            xp.reshape(x, (-1, sum(blocks), math.prod(x.shape[first_input:]))) for x in moved
        ]
        parts = [
            self._block_step(kit, *(x[:, start:stop] for x in matrices))
            for start, stop in pairwise([0, *accumulate(blocks)])
        ]
        joined = (
            parts[0]
            if len(parts) == 1
            else [xp.concat(x, axis=1) for x in zip(*parts, strict=True)]
        )
        back = tuple(map(order.index, range(len(order))))
        return [
            xp.permute_dims(xp.reshape(x, y.shape), back)
            for x, y in zip(joined, moved, strict=True)
        ]

    def _block_step(self, kit: Kit, direction: Value, *slots: Value) -> Sequence[Value]:
        """The step and the new slots for one block: a batch of matrices, of outputs by inputs."""
        table: Any = (
            POLAR_EXPRESS if self.ns_coefficients == "polar_express" else self.ns_coefficients
        )
        table = table if isinstance(table[0], tuple) else [table]
        triples = [table[min(step, len(table) - 1)] for step in range(self.ns_steps)]
        rows, columns = direction.shape[1:]
        if self.adjust_learning_rate == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        step = orthogonalised(kit, direction, triples, self.epsilon, self.ns_dtype)
        step, *new = self._rescaled(kit, step, *slots)
        step *= self.learning_rate * scale
        return step, *new

    def _rescaled(self, kit: Kit, orthogonal: Value, *slots: Value) -> Sequence[Value]:
        return (orthogonal,)
