"""Scalars that belong to all the parameters of a rule, since it sums over them all."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from updaters.step.plan import Plan

AsIndex = Callable[[Any], Any]  # puts an index where the scalars are


def clocks_sharing(plan: Plan, rule_type: str) -> list[int]:
    return [
        clock
        for target in plan.targets
        if target.settings.updater.type == rule_type and not target.settings.frozen
        for clock in target.clocks
    ]


def hand_to_newcomers(plan: Plan, clocks: list[int], as_index: AsIndex = np.asarray) -> None:
    """Before a step: one that has just joined takes the scalars of the one that has stepped most."""
    counts, scalars, _ = plan.counters
    scalars[as_index(np.array(clocks))] = scalars[clocks[np.argmax(counts[clocks])]] * 1  # a copy


def hand_to_the_idle(
    plan: Plan, clocks: list[int], stepped: Collection[int], as_index: AsIndex = np.asarray
) -> None:
    """After a step: those that had no gradient keep up."""
    if (first := next((clock for clock in clocks if clock in stepped), None)) is not None:
        plan.counters.scalars[as_index(np.array(clocks))] = plan.counters.scalars[first] * 1
