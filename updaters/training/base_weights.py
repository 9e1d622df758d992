"""Which weights `frozen=False` may leave out: those that a restarted program will have anyway."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from updaters.arrays import Array, device_of
from updaters.state.memory import Memory

_SAMPLED = 256  # values of each tensor


@dataclass
class BaseWeights:
    """Tracks whether the weights that a run does not train are still those that it began with."""

    changed: set[str] = field(default_factory=set)
    """The parameters that this run has trained, seen change, or got from a checkpoint."""
    samples: dict[str, int] = field(default_factory=dict)
    """A hash of a few values of each, from the first step. It is cheap, and shows a dense change."""
    checksums: dict[str, int] = field(default_factory=dict)
    """The checksum of each, from when it was first left out of a checkpoint."""

    def note(self, memory: Memory) -> None:
        """Sample the untrained weights before a step, except on a device, where the host would wait."""
        for name, parameter in memory.layout.items():
            if parameter.idle and name not in self.samples and not device_of(memory.held[name]):
                self.samples[name] = _sample(memory.held[name])

    def notice_changes(self, memory: Memory) -> set[str]:
        """Add the parameters whose samples differ now to `changed`, and return that set."""
        for name, sample in self.samples.items():
            if name in memory.held and _sample(memory.held[name]) != sample:
                self.changed.add(name)
        return self.changed

    def carried(self, sources: Mapping[str, str], trained: set[str]) -> "BaseWeights":
        """A copy for a rebuilt model. `sources` maps its parameters' names to the old ones."""
        return BaseWeights(
            {name for name, old in sources.items() if old in self.changed or old in trained},
            *(
                {name: digests[old] for name, old in sources.items() if old in digests}
                for digests in (self.samples, self.checksums)
            ),
        )


def _sample(flat: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(flat[:: 1 + flat.size // _SAMPLED]).tobytes())
