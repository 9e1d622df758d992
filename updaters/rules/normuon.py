"""NorMuon (arXiv 2510.05491)."""

from collections.abc import Sequence

from updaters.arrays import Shape
from updaters.config.kit import Kit
from updaters.config.registry import register
from updaters.config.schedule import ScheduledDecay
from updaters.config.slots import Mean, MeanSquare
from updaters.config.updater import Slots, Value
from updaters.rules.muon import Muon

_EPSILON = 1e-10


@register
class NorMuon(Muon):
    """Muon, with each output's share of the step evened out by its recent size. The norm stays."""

    beta2: ScheduledDecay = 0.95
    """The decay of each output's mean square."""

    def slots(self) -> Slots:
        return {"m": Mean(0), "s": MeanSquare(0)}

    def slot_shapes(self, shape: Shape) -> dict[str, Shape]:
        shapes, inputs = super().slot_shapes(shape), self._axes_in(len(shape)).inputs(len(shape))
        return shapes | {"s": tuple(1 if axis in inputs else x for axis, x in enumerate(shape))}

    def _rescaled(self, kit: Kit, orthogonal: Value, *slots: Value) -> Sequence[Value]:
        s = kit.mix(slots[0], kit.xp.mean(orthogonal**2, axis=2, keepdims=True), self.beta2)
        evened = orthogonal / (kit.xp.sqrt(s) + _EPSILON)
        return evened * (kit.norms(orthogonal) / (kit.norms(evened) + _EPSILON)), s
