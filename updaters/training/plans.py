"""Describes a run to a back end, as a plan for its updates and one for adding gradients up."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from updaters.arrays import device_of, widened
from updaters.config.settings import Settings
from updaters.rules.sgd import Sgd
from updaters.state.parameter import Parameter
from updaters.step.gradients import Gradients
from updaters.step.plan import Counters, Plan, Target, Values
from updaters.step.protocols import Device, Engine
from updaters.step.spikes import Guard
from updaters.training.progress import Accumulation

if TYPE_CHECKING:
    from updaters.training.run import Run

# Adding a gradient to its sum is a step of SGD at the rate -1. By cohort: trained, and idle.
_ADDING = (Settings(Sgd()), Settings(Sgd(), frozen=True))


def _common(run: "Run", parameter: Parameter) -> dict[str, Any]:
    """The fields that a parameter's target has in both plans."""
    name, team = parameter.name, run.team
    piece = run.memory.pieces[name]
    return {
        "name": name,
        "geometry": parameter.geometry,
        "piece": piece,
        "gather": partial(team.gather, parameter, piece) if team.cuts(parameter) else None,
        "speaks": team.writes(name),
        "shards": team.shards(parameter),
        "device": device_of(run.memory.held[name]) or run.device,
    }


def update_plan(run: "Run", cohorts: list[int]) -> Plan:
    config, progress, memory, targets = run.layout.config, run.progress, run.memory, []
    put = run.device.from_host
    for name, parameter in run.layout.parameters.items():
        dtype, parts, settings = parameter.dtype, memory.parts[name], parameter.settings
        slots = {key[6:]: part for key, part in parts.items() if key.startswith("state/")}
        targets.append(
            Target(
                **_common(run, parameter),
                settings=replace(settings, frozen=True) if parameter.unallocated else settings,
                dtype=dtype,
                gradient_dtype=widened(dtype)
                if config.accumulate > 1
                else run.team.reduced_dtype(dtype),
                cohort=cohorts[parameter.number],
                layer=parameter.layer,
                clocks=progress.clocks[name],
                row_clocks=progress.row_clocks.get(name),
                weights=None if parameter.idle else put(memory.weights(name)),
                master=put(parts["master"].flat) if "master" in parts else None,
                average=put(parts["average"].flat) if "average" in parts else None,
                slots={slot: put(part.flat) for slot, part in slots.items()},
                state_dtype=next(iter(slots.values())).flat.dtype if slots else None,
                encodings=tuple([part.slot.encoding for part in slots.values()]),
                rounds_weights=not config.master_weights,
                key=progress.rounding_keys.get(name, ""),
            )
        )
    counters = Counters(progress.counts, progress.scalars, progress.iteration)
    spikes = config.skip_spikes
    guard = None if spikes is None else Guard(progress.recent_norms, spikes.deviations)
    return Plan(targets, counters, config.judges_steps, exchange=run.team.exchange(), guard=guard)


def engine_for(host: Device, plan: Plan) -> Engine:
    """An engine for a plan, from the first device other than the host that has a trained target."""
    devices: list[Device] = [x.device for x in plan.targets if not x.settings.frozen]
    return next((x for x in devices if x is not host), host).engine(plan)


class Accumulator:
    """Adds gradients up over several calls, by a plan whose weights are the sums."""

    def __init__(self, run: "Run") -> None:
        self._device, parts = run.device, run.memory.parts
        targets = [
            Target(
                **_common(run, x),
                settings=_ADDING[x.idle],
                dtype=widened(x.dtype),
                gradient_dtype=run.team.reduced_dtype(x.dtype),
                cohort=int(x.idle),
                weights=None if x.idle else run.device.from_host(parts[x.name]["accumulator"].flat),
            )
            for x in run.layout.values()
        ]
        self.plan = Plan(
            targets,
            Counters.unread(),
            checks=run.layout.config.on_nonfinite != "ignore",
            exchange=run.team.exchange(),
        )
        self.engine = engine_for(run.device, self.plan)
        blocks = run.memory.blocks["accumulator"]
        block = blocks[0] if len(blocks) == 1 else None
        self._all = Gradients([target.weights for target in targets], buffer=block)
        self._idle = np.array([x.idle for x in run.layout.values()])

    def values(self, unscale: float, zero_gradients: bool) -> Values:
        return Values(_ADDING, np.full((len(_ADDING), 1), -1.0), unscale, unscale, zero_gradients)

    def total(self, accumulation: Accumulation, whole_rows: bool) -> Gradients:
        """The accumulated gradients. A parameter that has had only sparse ones gets a sparse sum."""
        dense = accumulation.dense
        if not whole_rows:  # restored from one process onto ranks, whose pieces cut through rows
            dense[list(accumulation.rows)] = True
        dense &= ~self._idle
        if (dense | self._idle).all():
            return self._all
        arrays = [x if has else None for x, has in zip(self._all.arrays, dense, strict=True)]
        rows = accumulation.sparse_rows()
        for index, listed in rows.items():
            target = self.plan.targets[index]
            sums = target.geometry.view(self._device.to_host(target.weights))
            arrays[index] = self._device.from_host(sums[listed])
            sums[listed] = 0  # the update clears only what it reads in place
        return Gradients(arrays, rows)
