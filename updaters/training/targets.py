"""Describes a run to a back end."""

from updaters.arrays import Array, widened
from updaters.config.settings import Settings
from updaters.rules.sgd import Sgd
from updaters.state.buffers import Buffers
from updaters.state.clocks import Clocks
from updaters.step.plan import Counters, Plan, Target
from updaters.step.protocols import Device
from updaters.training.team import Team

# Adding a gradient to its sum is a step of SGD at the rate -1. By cohort: trained, and frozen.
ADDING = (Settings(Sgd()), Settings(Sgd(), frozen=True))


def update_plan(
    buffers: Buffers,
    clocks: Clocks,
    iteration: Array,
    cohorts: list[int],
    device: Device,
    team: Team,
) -> Plan:
    config, dtype = buffers.catalog.config, buffers.dtype
    targets = []
    for name, entry in buffers.catalog.items():
        part = buffers.parts[name]
        further = {kind: device.from_host(x) for kind, x in part.per_weight.items()}
        targets.append(
            Target(
                name=name,
                geometry=entry.geometry,
                settings=entry.settings,
                dtype=dtype,
                gradient_dtype=widened(dtype)
                if config.accumulate > 1
                else team.reduced_dtype(dtype),
                piece=part.piece,
                cohort=cohorts[entry.number],
                layer=entry.layer,
                clocks=clocks.ranges[name],
                row_clocks=clocks.row_clocks[name],
                weights=device.from_host(part.weights),
                master=further.get("master"),
                average=further.get("average"),
                slots={slot: device.from_host(x) for slot, x in part.slots.items()},
                state_dtype=buffers.flat["state"].dtype,
            )
        )
    counters = Counters(clocks.counts, clocks.scalars, iteration)
    return Plan(targets, counters, config.ema, checks=config.on_nonfinite != "ignore")


def adding_plan(buffers: Buffers, device: Device, team: Team) -> Plan:
    """Its weights are the accumulated sums."""
    targets = []
    for name, entry in buffers.catalog.items():
        part = buffers.parts[name]
        targets.append(
            Target(
                name=name,
                geometry=entry.geometry,
                settings=ADDING[entry.frozen],
                dtype=widened(buffers.dtype),
                gradient_dtype=team.reduced_dtype(buffers.dtype),
                piece=part.piece,
                cohort=int(entry.frozen),
                weights=None if entry.frozen else device.from_host(part.per_weight["accumulator"]),
            )
        )
    return Plan(targets, Counters.unread(), checks=buffers.catalog.config.on_nonfinite != "ignore")
