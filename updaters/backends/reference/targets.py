"""Steps parameters: load their streams, run `maths.step`, and store what comes back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from updaters.arrays import Array, Geometry
from updaters.backends.reference import whole
from updaters.backends.reference.computed import (
    AwaitsOthers,
    AwaitsOwners,
    AwaitsRanks,
    Call,
    Computed,
    NeedsWhole,
)
from updaters.backends.reference.owners import Held, Job, solved
from updaters.backends.reference.streams import Streams, load_batch, store_batch
from updaters.config.kit import Shard, Work
from updaters.config.matrix import takes_batches, takes_shards
from updaters.config.updater import Clock, TensorRule, gets_arrays
from updaters.errors import ConfigError
from updaters.step import maths, sharing
from updaters.step.axes import axes_of
from updaters.step.plan import (
    FIRST_SLOT,
    GRADIENT,
    WEIGHTS,
    AnyArray,
    Exchange,
    Plan,
    Target,
    Values,
)
from updaters.step.protocols import Device, Reduce

# By target. A dense gradient is flat. A sparse one is shaped, and comes with its distinct rows.
Live: TypeAlias = Mapping[int, tuple[AnyArray, Array | None]]

_BATCH = 2**18  # values. More would leave the cache, and cost fresh pages for each temporary.

_ROUND = 2**26  # values of matrices that a rank has on their way to their owners at once


@dataclass
class _Batch:
    """Parameters that are stepped by one call of their rule, with what that has waited for so far."""

    index: int
    """The first member's place among the targets. The others are stepped by its settings."""
    first: Streams
    members: list[Streams] = field(default_factory=list)
    totals: list[AnyArray] = field(default_factory=list)
    answers: list[Sequence[AnyArray]] | None = None


@dataclass
class Step:
    """One step in progress, which the counters already count."""

    plan: Plan
    device: Device
    values: Values
    scopes: Sequence[int]
    norms: AnyArray
    """The norm of each scope."""
    is_deferred: bool = False
    """Whether sums stay on the device, where the scalars then are too."""
    verdict: AnyArray = None
    """Whether the step goes ahead, if only the device knows. If not, values are stored as they were."""
    has_stored: bool = False

    def begin_storing(self) -> None:
        """From now on, a failure leaves the step counted, and torn."""
        self.has_stored = True

    def take(self, live: Live, reduce: Reduce | None) -> None:
        shared: dict[str, list[Any]] = {}
        as_index = self.device.from_host if self.is_deferred else np.asarray
        for waiting in self._rounds(self._batches(live)):
            while waiting:
                stopped = [(x, why) for x in waiting if (why := self._try(x, shared)) is not None]
                waiting = [batch for batch, _ in stopped]
                if sums := [(x, why.own) for x, why in stopped if isinstance(why, AwaitsRanks)]:
                    self._add_up(sums)
                elif work := [(x, why.own) for x, why in stopped if isinstance(why, AwaitsOwners)]:
                    self._hand_to_owners(work)
                else:
                    self._share(stopped, shared, as_index)
        stepped = {clock for index in live for clock in self.plan.targets[index].clocks}
        for kind in shared:
            sharing.hand_to_the_idle(
                self.plan, sharing.clocks_sharing(self.plan, kind), stepped, as_index
            )
        if reduce is not None:
            self._hand_scalars_to_other_ranks(reduce)

    @cached_property
    def _exchange(self) -> Exchange | None:
        exchange = self.plan.exchange
        return exchange if exchange is not None and exchange.are_in_step() else None

    def _rounds(self, batches: list[_Batch]) -> list[list[_Batch]]:
        """The batches in rounds, which bound the memory of the matrices on their way to their owners.

        Every rank owns some matrices of each round.
        """
        rounds, held, count = [list[_Batch]()], 0, 0
        for batch in batches:
            target = batch.first.target
            if self._exchange is None or not takes_batches(target.settings.updater):
                rounds[0].append(batch)
                continue
            if held > _ROUND and count >= self._exchange.size:
                rounds, held, count = [*rounds, []], 0, 0
            rounds[-1].append(batch)
            each = (
                max(map(len, target.shards))
                if takes_shards(target.settings.updater)
                else 3 * target.geometry.size
            )
            held, count = held + each * len(batch.members), count + len(batch.members)
        return rounds

    def _share(
        self, stopped: list[tuple[_Batch, Any]], shared: dict[str, list[Any]], as_index: Any
    ) -> None:
        parts: defaultdict[str, list[Any]] = defaultdict(list)
        for batch, why in stopped:
            parts[batch.first.recipe.settings.updater.type].append(why.own)
        for kind, each in parts.items():
            if kind in shared:
                shared[kind].append(sum(each))
                continue
            # Only now is it known to share its scalars, so it starts again with those.
            sharing.hand_to_newcomers(self.plan, sharing.clocks_sharing(self.plan, kind), as_index)
            shared[kind] = []
            for batch, _ in stopped:
                batch.totals.clear()

    def _add_up(self, sums: list[tuple[_Batch, AnyArray]]) -> None:
        """One exchange serves all the parameters."""
        assert self._exchange is not None
        flats = [own.reshape(-1) * batch.first.target.speaks for batch, own in sums]
        totals = self._exchange.add_up(self.device.namespace.concat(flats)).split(
            [*map(len, flats)]
        )
        for (batch, own), total in zip(sums, totals, strict=True):
            batch.totals.append(total.reshape(own.shape))

    def _hand_to_owners(self, waiting: list[tuple[_Batch, Sequence[Work]]]) -> None:
        assert self._exchange is not None
        by_dtype: defaultdict[tuple[object, Device], list[Job]] = defaultdict(list)
        places = []
        for batch, work in waiting:
            first, target = batch.first, batch.first.target
            for function, arrays in work:
                jobs, count = by_dtype[arrays[0].dtype, first.device], len(arrays[0])
                code = getattr(function, "__code__", None)
                kind = target.cohort, target.geometry, arrays[0].shape[1:], code
                places.append((batch, jobs, range(len(jobs), len(jobs) + count)))
                jobs += [
                    Job(function, self._held(first, [x[at] for x in arrays]), kind)
                    for at in range(count)
                ]
        results = {
            id(jobs): solved(jobs, self._exchange, device) for (_, device), jobs in by_dtype.items()
        }
        for batch, jobs, numbers in places:
            stacks = zip(*(results[id(jobs)][x] for x in numbers), strict=True)
            answer = [x[0][None] if len(x) == 1 else self.device.namespace.stack(x) for x in stacks]
            batch.answers = [*(batch.answers or ()), answer]

    def _held(self, streams: Streams, arrays: list[AnyArray]) -> list[Held]:
        """A job's arrays, with how the ranks share each. Only the first can be sharded."""
        target, ranks = streams.target, len(streams.target.shards)
        geometries = (Geometry.ordered(tuple(x.shape)) for x in arrays)
        held = [
            Held(x, y, (range(y.size),) * ranks) for x, y in zip(arrays, geometries, strict=True)
        ]
        if streams.shard is not None:
            held[0] = Held(arrays[0], target.geometry, target.shards)
        return held

    def _batches(self, live: Live) -> list[_Batch]:
        plan, values, batches = self.plan, self.values, []
        known: dict[object, Any] = {}
        growing: dict[object, _Batch] = {}
        for index, (gradient, rows) in live.items():
            target = plan.targets[index]
            kind = (
                target.cohort,
                target.geometry,
                target.dtype,
                target.gradient_dtype,
                target.encodings,
                target.device,
                target.shards,
            )
            if kind not in known:
                recipe = plan.recipe(target, values.settings[target.cohort])
                rule, geometries = recipe.settings.updater, recipe.geometries(target.geometry)
                in_batches = takes_batches(rule) and not recipe.settings.takes_norms
                takes_rows = takes_shards(rule) or not (gets_arrays(rule) or takes_batches(rule))
                known[kind] = (
                    recipe,
                    geometries,
                    in_batches,
                    takes_rows,
                    target.geometry.size,
                    len(known),
                )
            recipe, geometries, in_batches, takes_rows, size, number = known[kind]
            is_whole = in_batches or isinstance(recipe.settings.updater, TensorRule)
            if is_whole and not (size and (target.piece or target.gather)):
                continue
            weights = target.weights if values.weights is None else values.weights[index]
            device = target.device or self.device
            streams = Streams(
                target, recipe, device, gradient, rows, weights, geometries, self._exchange
            )
            if target.shards and takes_rows and _has_rows(target):
                streams.take_rows()
            streams.is_piece = streams.is_piece and not is_whole and len(set(geometries)) == 1
            key: object = index
            if in_batches:
                count = plan.counters.counts.item(target.clocks.start)
                key = number, count, self.scopes[index], target.gather is None
            if key not in growing or len(growing[key].members) * size >= _BATCH:
                growing[key] = _Batch(index, streams)
                batches.append(growing[key])
            growing[key].members.append(streams)
        return batches

    def _try(self, batch: _Batch, shared: Any) -> AwaitsOthers | None:
        """Step a batch. Returns what it has to wait for, or None once it is done."""
        first = batch.first
        kind = first.recipe.settings.updater.type
        try:
            self._step(batch, shared.get(kind, ()))
        except NeedsWhole:
            first.is_piece = False
            return self._try(batch, shared)
        except AwaitsOthers as waiting:
            return waiting.with_traceback(None)  # which would keep the rule's temporaries
        except ConfigError as error:
            raise ConfigError(f"{kind}.update: {error}") from error
        return None

    def _step(self, batch: _Batch, shared: Sequence[Any]) -> None:
        first, xp, counters = batch.first, self.device.namespace, self.plan.counters
        shard = None if first.shard is None else _shard_of(first.target)
        target, recipe, rule = first.target, first.recipe, first.recipe.settings.updater
        frame = Call(
            target.geometry.shape,
            recipe.work_dtype,
            device=first.device,
            is_deferred=self.is_deferred,
            is_piece=first.is_piece,
            shared=shared,
            shard=shard,
            totals=iter(batch.totals),
            kit=whole.KitAmongRanks(xp, shard, batch.answers) if self._exchange else None,
        )
        work, batched = self.device.dtype(recipe.work_dtype), takes_batches(rule)
        loaded = {}
        for stream in (stream for stream, x in enumerate(first.arrays) if x is not None):
            array = load_batch(batch.members, stream) if batched else first.load(stream)
            # Slots are copied, since a rule may assign one to another. The rest is only read.
            array = xp.astype(array, work, copy=stream >= FIRST_SLOT and not batched)
            if batched and stream == GRADIENT and self.verdict is not None:
                array = xp.where(self.verdict, array, 0.0)  # a decomposition would warn of a NaN
            axes = axes_of(first.geometries[stream].shape)
            loaded[stream] = Computed(array, frame, True, axes, first.is_sharded(stream))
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
                number(self.norms[scope] if (scope := self.scopes[batch.index]) else 0.0),
            )
            stores, new_scalars[clock] = maths.step(
                recipe, loaded, [*map(number, scalars[clock] * 1)], now, *call
            )
            for stream, value in stores.items():
                new = (value.own_rows() if first.is_sharded(stream) else value).on_device()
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
                store_batch(batch.members, stream, new, int(counts))
            else:
                first.store(stream, new, counts)

    def _hand_scalars_to_other_ranks(self, reduce: Reduce) -> None:
        """Give all ranks the scalars of the rules that only one rank steps."""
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


def _has_rows(target: Target) -> bool:
    """Whether each rank holds some of its several rows."""
    if not (target.gather and target.geometry.size and target.row_clocks is None):
        return False
    return target.geometry.shape[target.geometry.axes[0]] > 1


def _shard_of(target: Target) -> Shard:
    shape, (axis, *_) = target.geometry
    row = target.geometry.size // shape[axis]
    own = range(target.piece.start // row, target.piece.stop // row)
    return Shard(shape, axis, own, [x.start // row for x in target.shards])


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
