"""Which weights `frozen=False` may leave out: those that a restarted program will have anyway."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from updaters.arrays import Array, device_of
from updaters.state.buffers import Buffers

_SAMPLED = 256  # values of each tensor


@dataclass
class BaseWeights:
    changed: set[str] = field(default_factory=set)
    """The parameters that this run has trained, seen change, or got from a checkpoint."""
    samples: dict[str, int] = field(default_factory=dict)
    """Digests from the first step. They are too small to cost anything, and show a dense change."""
    checksums: dict[str, int] = field(default_factory=dict)
    """Of the weights as they were first left out of a checkpoint."""

    def note(self, buffers: Buffers) -> None:
        """Before a step. Reading a device would make the host wait."""
        for name, entry in buffers.catalog.items():
            held = buffers.parts[name].held
            if entry.idle and name not in self.samples and not device_of(held):
                self.samples[name] = _sample(held)

    def resampled(self, buffers: Buffers) -> list[str]:
        """Those whose values are no longer the ones that were noted."""
        parts = buffers.parts
        return [x for x, y in self.samples.items() if x in parts and _sample(parts[x].held) != y]

    def carried(self, sources: Mapping[str, str], trained: set[str]) -> "BaseWeights":
        """For a rebuilt model, in which `sources` gives parameters their names here."""
        return BaseWeights(
            {name for name, old in sources.items() if old in self.changed or old in trained},
            *(
                {name: digests[old] for name, old in sources.items() if old in digests}
                for digests in (self.samples, self.checksums)
            ),
        )


def _sample(flat: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(flat[:: 1 + flat.size // _SAMPLED]).tobytes())
