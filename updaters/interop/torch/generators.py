"""torch's default random generators, which dropout draws from."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from updaters.backends.torch import is_fake
from updaters.interop.torch.arrays import local_of


def devices_of(tensors: Iterable[Tensor]) -> dict[str, torch.device]:
    """The CPU, and the accelerators that hold these tensors, by keys that omit a device's own index."""
    found = dict.fromkeys(x.device for x in map(local_of, tensors) if not (x.is_cpu or is_fake(x)))
    cards = [x for x in found if hasattr(getattr(torch, x.type, None), "get_rng_state")]
    return {"cpu": torch.device("cpu")} | {f"{x.type} {i}": x for i, x in enumerate(cards)}


def states(devices: Mapping[str, torch.device]) -> dict[str, bytes]:
    def state_of(device: torch.device) -> Tensor:
        if device.type == "cpu":
            return torch.get_rng_state()
        state: Tensor = torch.get_device_module(device).get_rng_state(device)
        return state

    return {key: np.from_dlpack(state_of(device)).tobytes() for key, device in devices.items()}


def set_states(devices: Mapping[str, torch.device], saved: Mapping[str, bytes]) -> None:
    """Restore the saved generators. A device of a kind that the checkpoint lacks keeps its own state."""
    for key in devices.keys() & saved.keys():
        device = devices[key]
        with suppress(RuntimeError, TypeError, ValueError):  # another release's generator
            state = torch.frombuffer(bytearray(saved[key]), dtype=torch.uint8)
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)
