"""Steps parameters: load their streams, run `maths.step`, and store what comes back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from updaters.arrays import Array
from updaters.backends.reference import whole
from updaters.backends.reference.computed import AwaitsOthers, Call, Computed, NeedsWhole
from updaters.backends.reference.streams import Streams, load_batch, store_batch
from updaters.config.clipping import AdaptiveClip
from updaters.config.matrix import takes_batches
from updaters.config.updater import Clock, TensorRule, gets_arrays
from updaters.errors import ConfigError
from updaters.step import maths, sharing
from updaters.step.axes import axes_of
from updaters.step.plan import FIRST_SLOT, GRADIENT, WEIGHTS, AnyArray, Plan, Values
from updaters.step.protocols import Device, Reduce

# By target. A dense gradient is flat. A sparse one is shaped, and comes with its distinct rows.
Live: TypeAlias = Mapping[int, tuple[AnyArray, Array | None]]

_BATCH = 2**19  # values. More would leave the cache, and cost fresh pages for each temporary.


@dataclass
class Step:
    """The counters already count it."""

    plan: Plan
    device: Device
    values: Values
    scopes: Sequence[int]
    norms: AnyArray
    """Of each scope."""
    is_deferred: bool = False
    """Whether sums stay on the device, where the scalars then are too."""
    verdict: AnyArray = None
    """If only the device knows it. Where it is false, all values are stored as they were."""
    has_stored: bool = False

    def begin_storing(self) -> None:
        """From now on, a failure leaves the step counted, and torn."""
        self.has_stored = True

    def take(self, live: Live, reduce: Reduce | None) -> None:
        waiting = self._batches(live)
        shared: dict[str, list[Any]] = {}
        as_index = self.device.from_host if self.is_deferred else np.asarray
        while waiting:
            parts: defaultdict[str, list[Any]] = defaultdict(list)
            waiting = [batch for batch in waiting if not self._try(batch, shared, parts)]
            for kind, each in parts.items():
                if kind in shared:
                    shared[kind].append(sum(each))
                else:  # only now is it known to share its scalars, so it starts again with those
                    sharing.hand_to_newcomers(
                        self.plan, sharing.clocks_sharing(self.plan, kind), as_index
                    )
                    shared[kind] = []
        stepped = {clock for index in live for clock in self.plan.targets[index].clocks}
        for kind in shared:
            sharing.hand_to_the_idle(
                self.plan, sharing.clocks_sharing(self.plan, kind), stepped, as_index
            )
        if reduce is not None:
            self._hand_scalars_to_other_ranks(reduce)

    def _batches(self, live: Live) -> list[list[tuple[int, Streams]]]:
        plan, values, batches = self.plan, self.values, []
        known: dict[object, Any] = {}
        growing: dict[object, list[tuple[int, Streams]]] = {}
        for index, (gradient, rows) in live.items():
            target = plan.targets[index]
            kind = (
                target.cohort,
                target.geometry,
                target.dtype,
                target.gradient_dtype,
                target.encodings,
                target.device,
            )
            if kind not in known:
                recipe = plan.recipe(target, values.settings[target.cohort])
                rule, geometries = recipe.settings.updater, recipe.geometries(target.geometry)
                by_unit = isinstance(recipe.settings.clip, AdaptiveClip)
                in_batches = takes_batches(rule) and not by_unit
                known[kind] = recipe, geometries, isinstance(rule, TensorRule), in_batches
            recipe, geometries, is_whole, in_batches = known[kind]
            size = target.geometry.size
            if is_whole and not (size and (target.piece or target.gather)):
                continue
            weights = target.weights if values.weights is None else values.weights[index]
            device = target.device or self.device
            streams = Streams(target, recipe, device, gradient, rows, weights, geometries)
            streams.is_piece = streams.is_piece and not is_whole and len(set(geometries)) == 1
            key: object = index
            if in_batches:
                key = (
                    kind,
                    plan.counters.counts.item(target.clocks.start),
                    self.scopes[index],
                    target.gather is None,
                )
            if key not in growing or len(growing[key]) * size >= _BATCH:
                growing[key] = []
                batches.append(growing[key])
            growing[key].append((index, streams))
        return batches

    def _try(self, batch: list[tuple[int, Streams]], shared: Any, parts: Any) -> bool:
        """False if it has to wait for a shared sum, to whose `parts` it has then added its own."""
        first = batch[0][1]
        kind = first.recipe.settings.updater.type
        try:
            self._step(batch, shared.get(kind, ()))
        except NeedsWhole:
            first.is_piece = False
            return self._try(batch, shared, parts)
        except AwaitsOthers as waiting:
            parts[kind].append(waiting.own)
            return False
        except ConfigError as error:
            raise ConfigError(f"{kind}.update: {error}") from error
        return True

    def _step(self, batch: list[tuple[int, Streams]], shared: Sequence[Any]) -> None:
        (index, first), xp, counters = batch[0], self.device.namespace, self.plan.counters
        target, recipe, rule = first.target, first.recipe, first.recipe.settings.updater
        frame = Call(
            target.geometry.shape,
            recipe.work_dtype,
            device=first.device,
            is_deferred=self.is_deferred,
            is_piece=first.is_piece,
            shared=shared,
        )
        work, batched = self.device.dtype(recipe.work_dtype), takes_batches(rule)
        loaded = {}
        alike = [streams for _, streams in batch]
        for stream in (stream for stream, x in enumerate(first.arrays) if x is not None):
            array = load_batch(alike, stream) if batched else first.load(stream)
            # Slots are copied, since a rule may assign one to another. The rest is only read.
            array = xp.astype(array, work, copy=stream >= FIRST_SLOT and not batched)
            if batched and stream == GRADIENT and self.verdict is not None:
                array = xp.where(self.verdict, array, 0.0)  # a decomposition would warn of a NaN
            axes = axes_of(first.geometries[stream].shape)
            loaded[stream] = Computed(array, frame, True, axes)
        loaded.setdefault(WEIGHTS, loaded[GRADIENT])  # absent only if the rule does not read them

        number, scalars = loaded[GRADIENT].number, counters.scalars[:, : len(rule.scalars())]
        call = (whole.on_batch,) if batched else (whole.on_host,) if gets_arrays(rule) else ()
        results: dict[int, AnyArray] = {}
        new_scalars = {}
        for own, clock in enumerate(target.clocks):
            frame.shared_sums = 0  # each clock reads the same ones
            now = maths.Moment(
                Clock(number(counters.counts.item(clock)), number(counters.iteration.item() - 1)),
                [number(value) for value in self.values.scheduled[target.cohort]],
                number(self.values.scale_of(target)),
                number(self.norms[scope] if (scope := self.scopes[index]) else 0.0),
            )
            stores, new_scalars[clock] = maths.step(
                recipe, loaded, [*map(number, scalars[clock] * 1)], now, *call
            )
            for stream, value in stores.items():
                new = value.on_device()
                if own:
                    follows = first.device.from_host(np.asarray(_clocks_of(first, stream) == own))
                    new = xp.where(follows, new, results[stream])
                results[stream] = new
        if self.verdict is not None:
            results = {
                x: xp.where(self.verdict, new, loaded[x].value) for x, new in results.items()
            }

        self.begin_storing()
        for clock, new in new_scalars.items():
            for column, scalar in enumerate(new):
                scalars[clock, column] = scalar.value
        for stream, new in reversed(results.items()):  # a slot may be given w or g as it lies
            counts = counters.counts[target.clocks.start + _clocks_of(first, stream, flat=True)]
            if batched:
                store_batch(alike, stream, new, int(counts))
            else:
                first.store(stream, new, counts)

    def _hand_scalars_to_other_ranks(self, reduce: Reduce) -> None:
        """Those of the rules that only one rank steps."""
        targets = [
            x
            for x in self.plan.targets
            if gets_arrays(rule := x.settings.updater)
            and rule.scalars()
            and x.gather is None
            and x.geometry.size
        ]
        if clocks := [target.clocks.start for target in targets]:
            scalars = self.plan.counters.scalars
            owned = np.where([[bool(x.piece) and x.speaks] for x in targets], scalars[clocks], 0)
            scalars[clocks] = reduce(owned.ravel()).reshape(owned.shape)


def _clocks_of(streams: Streams, stream: int, flat: bool = False) -> Any:
    """Which of its parameter's clocks each value follows, as it is loaded or as it is stored."""
    target, geometry = streams.target, streams.geometries[stream]
    if target.row_clocks is None or geometry.shape[:1] != target.geometry.shape[:1]:
        return 0
    by_row = target.row_clocks.reshape(-1, *[1] * (len(geometry.shape) - 1))
    if streams.rows is not None:
        return by_row[streams.rows]
    if not (flat or streams.is_piece):
        return by_row
    piece = streams.piece(stream)
    return geometry.flatten(np.broadcast_to(by_row, geometry.shape))[piece.start : piece.stop]
