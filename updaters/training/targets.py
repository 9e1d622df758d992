"""Describes a run to a back end."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from updaters.arrays import device_of, widened
from updaters.config.settings import Settings
from updaters.rules.sgd import Sgd
from updaters.step.plan import Counters, Plan, Target
from updaters.step.protocols import Device, Engine

if TYPE_CHECKING:
    from updaters.training.run import Run

# Adding a gradient to its sum is a step of SGD at the rate -1. By cohort: trained, and frozen.
ADDING = (Settings(Sgd()), Settings(Sgd(), frozen=True))


def update_plan(run: "Run", cohorts: list[int]) -> Plan:
    config, clocks, device, targets = run.catalog.config, run.clocks, run.device, []
    for name, entry in run.catalog.items():
        part, dtype = run.buffers.parts[name], run.buffers.dtypes[name]
        further = {kind: device.from_host(x) for kind, x in part.per_weight.items()}
        targets.append(
            Target(
                name=name,
                geometry=entry.geometry,
                settings=replace(entry.settings, frozen=True) if entry.dormant else entry.settings,
                dtype=dtype,
                gradient_dtype=widened(dtype)
                if config.accumulate > 1
                else run.team.reduced_dtype(dtype),
                piece=part.piece,
                cohort=cohorts[entry.number],
                layer=entry.layer,
                clocks=clocks.ranges[name],
                row_clocks=clocks.row_clocks[name],
                weights=None if entry.idle else device.from_host(part.weights),
                master=further.get("master"),
                average=further.get("average"),
                slots={slot: device.from_host(x) for slot, x in part.slots.items()},
                state_dtype=next((x.dtype for x in part.slots.values()), None),
                encodings=tuple(slot.encoding for slot in entry.slots.values()),
                rounds_weights=not config.master_weights,
                key=run.rounding_keys.get(name, ""),
                gather=partial(run.team.gather, entry, part.piece)
                if run.team.cuts(entry)
                else None,
                speaks=run.team.writes(name),
                device=device_of(part.held) or run.device,
            )
        )
    counters = Counters(clocks.counts, clocks.scalars, run.iteration)
    return Plan(targets, counters, config.ema, checks=config.on_nonfinite != "ignore")


def adding_plan(run: "Run") -> Plan:
    """Its weights are the accumulated sums."""
    targets = []
    for name, entry in run.catalog.items():
        part, dtype = run.buffers.parts[name], run.buffers.dtypes[name]
        targets.append(
            Target(
                name=name,
                geometry=entry.geometry,
                settings=ADDING[entry.idle],
                dtype=widened(dtype),
                gradient_dtype=run.team.reduced_dtype(dtype),
                piece=part.piece,
                cohort=int(entry.idle),
                gather=partial(run.team.gather, entry, part.piece)
                if run.team.cuts(entry)
                else None,
                speaks=run.team.writes(name),
                device=device_of(part.held) or run.device,
                weights=None
                if entry.idle
                else run.device.from_host(part.per_weight["accumulator"]),
            )
        )
    return Plan(targets, Counters.unread(), checks=run.catalog.config.on_nonfinite != "ignore")


def engine_for(run: "Run", plan: Plan) -> Engine:
    """If any target is on another device than the host, that device provides it."""
    devices: list[Device] = [x.device for x in plan.targets if not x.settings.frozen]
    return next((x for x in devices if x is not run.device), run.device).engine(plan)
