"""Muon: momentum, orthogonalised by Newton-Schulz steps."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from updaters.arrays import Shape
from updaters.config.fields import AnyCase, Count, to_number
from updaters.config.matrix import Kit, MatrixRule, axes_for
from updaters.config.registry import register
from updaters.config.schedule import LearningRate
from updaters.config.slots import Mean
from updaters.config.updater import Clock, RuleState, Slots, Value
from updaters.errors import ConfigError, LayoutError, brief
from updaters.rules.common import DecoupledDecay, Epsilon, MomentumFactor, Nesterov, decayed

Triple = tuple[float, float, float]

_POLAR_EXPRESS = (  # timm's table (arXiv 2505.16932)
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)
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
    """torch's Muon. It orthogonalises in the working dtype, not in bfloat16."""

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

    def slots(self) -> Slots:
        return {"m": Mean(0)}

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(self._inner_shape(shape)) < 2:
            raise LayoutError(
                f"Muon needs a matrix, got the shape {shape}. "
                'Give it a group with "role": "matrix", and the other parameters another rule.'
            )
        return super().slot_shapes(shape)

    def _update_batch(self, kit: Kit, w: Value, g: Value, state: RuleState, clock: Clock) -> Value:
        state.m = kit.mix(state.m, g, self.momentum)
        direction = kit.mix(state.m, g, self.momentum) if self.nesterov else state.m
        axes, xp = axes_for(self), kit.xp
        outputs = 1 + sum(x not in axes.stacked for x in range(axes.outputs[0]))
        if self.matrices == "stack":
            (rows, columns), outputs = g.shape[-2:], 1
        else:
            direction = direction if outputs == 1 else xp.moveaxis(direction, outputs, 1)
            rows, columns = direction.shape[1], math.prod(direction.shape[2:])
        if self.adjust_learning_rate == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        matrices = self._orthogonalise(kit, xp.reshape(direction, (-1, rows, columns)))
        step = self.learning_rate * scale * xp.reshape(matrices, direction.shape)
        step = step if outputs == 1 else xp.moveaxis(step, 1, outputs)
        return decayed(step, w, self.weight_decay, self.learning_rate)

    def _orthogonalise(self, kit: Kit, x: Value) -> Value:
        xp = kit.xp
        if x.shape[1] > x.shape[2]:  # keeps the Gram matrix small
            return xp.matrix_transpose(self._orthogonalise(kit, xp.matrix_transpose(x)))
        table: Any = (
            _POLAR_EXPRESS if self.ns_coefficients == "polar_express" else self.ns_coefficients
        )
        table = table if isinstance(table[0], tuple) else [table]
        # Scaled first, so that a float32 square cannot overflow.
        largest = xp.clip(xp.max(xp.abs(x), axis=(1, 2), keepdims=True), min=1e-30)
        x = x / largest
        x /= xp.maximum(
            xp.linalg.vector_norm(x, axis=(1, 2), keepdims=True), self.epsilon / largest
        )
        for step in range(self.ns_steps):
            a, b, c = table[min(step, len(table) - 1)]
            gram = x @ xp.matrix_transpose(x)
            x = kit.product_plus(1.0, kit.product_plus(c, gram, gram, b, gram), x, a, x)
        return x
