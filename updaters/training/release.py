"""A step in which each parameter is updated as soon as its gradient is there."""

from dataclasses import replace
from typing import Any

import numpy as np

from updaters.config.clipping import ClipL2PerLayer, GlobalNorm, RenormalizeL2PerLayer
from updaters.errors import ConfigError, GradientError, listed
from updaters.state.layout import Layout
from updaters.step.gradients import Gradients
from updaters.step.plan import Outcome
from updaters.step.trace import shares_sums
from updaters.training.run import Run
from updaters.training.step import StepReport


def check_can_release(layout: Layout) -> None:
    config, trained = layout.config, [x for x in layout.values() if not x.frozen]
    spanning = GlobalNorm | ClipL2PerLayer | RenormalizeL2PerLayer
    parts = {x.settings.clip.type for x in trained if isinstance(x.settings.clip, spanning)}
    parts |= {x.updater.type for x in trained if shares_sums(x.settings, x.geometry)}
    parts |= {"accumulate"} if config.accumulate > 1 else set()
    parts |= {'on_nonfinite "skip"'} if config.on_nonfinite == "skip" else set()
    parts |= {"skip_spikes"} if config.skip_spikes else set()
    if parts:
        raise ConfigError(
            f'gradients="release" steps each parameter alone, but the config\'s {", ".join(sorted(parts))} '
            'needs all the gradients first. Use gradients="8bit", or take that out. A trainer\'s own '
            "clip counts too."
        )


class Release:
    """One step of `gradients="release"`, open from the first gradient until `finish`.

    The run holds it, so it keeps no reference to the run.
    """

    def __init__(self, run: Run) -> None:
        run.check_training("step")
        run.pull("edits")
        run.stepper.prepare(run, Gradients([]), None, None, False)
        self._sections, self._reduce = run.stepper.sections(run), run.team.sum
        config = run.layout.config
        is_plain = (
            config.accumulate == 1 and config.on_nonfinite != "skip" and not config.skip_spikes
        )
        if self._sections.sharing or self._sections.clips_by_norm or not is_plain:
            check_can_release(run.layout)  # a restore may have brought another config
        if run.starter.pending:
            run.starter.follow()
        values = run.stepper.values(1.0, 1.0)
        self._values = replace(values, scheduled=values.scheduled.copy(), may_defer=True)
        self._squares = np.zeros(len(self._sections.whole))
        self._later: list[tuple[range, Any]] = []
        self._has_begun = False

    def take(self, run: Run, numbers: range, gradients: Gradients) -> None:
        outcome = self._sections.step(numbers, gradients, self._values, self._reduce)
        if outcome.later is None:
            self._note(run, numbers, outcome)
        elif self._sections.measures or self._sections.plan.counters.scalars.size:
            self._later.append((numbers, outcome.later))
        self._has_begun = True

    def _note(self, run: Run, numbers: range, outcome: Outcome) -> None:
        if outcome.norm is not None:
            self._squares[numbers.start : numbers.stop] += outcome.squares
        if not outcome.applied:
            targets = self._sections.plan.targets
            names = listed(
                targets[x].name for x in np.flatnonzero(~np.isfinite(self._squares)).tolist()
            )
            run.stepper.open(None)
            if self._has_begun:
                run.tear(f"a step (the gradient of {names} was not finite)")
            others = (
                "Others have been stepped, so restore a checkpoint"
                if self._has_begun
                else "Nothing was changed"
            )
            raise GradientError(
                f"the gradient of {names} holds a NaN or an infinity, and was not applied. {others}. "
                'With gradients="8bit", such a step is refused whole.'
            )

    def finish(self, run: Run, left: Gradients) -> StepReport:
        """Complete the step. `left` has the gradients that were not handed over during backward."""
        now = run.stepper.values(1.0, 1.0)
        is_as_begun = now.settings is self._values.settings and np.array_equal(
            now.scheduled, self._values.scheduled, equal_nan=True
        )
        if any(x is not None for x in left.arrays):
            self.take(run, self._sections.whole, left)
        for numbers, wait in self._later:
            self._note(run, numbers, wait())
        sections, squares = self._sections, self._squares
        norm = float(sections.judge(squares, self._values).norm) if sections.measures else None
        report = run.stepper.judged(run, self._values, Outcome(norm, True, squares))
        run.progress.set(report.iteration)
        run.stepper.open(None)
        if not is_as_begun:
            raise ConfigError(
                'a rate or a setting was changed between backward and step, but with gradients="release" '
                "backward had stepped by the old one. Change it before backward."
            )
        return report
