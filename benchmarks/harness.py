"""Times contenders side by side, and prints the rows of a table."""

import gc
import socket
import statistics
import time

import numpy as np


def race(contenders, rounds=15, burst=0.05):
    """The median seconds per call of each. They take turns, so a noisy spell hits all alike.

    Each turn starts with a pause, in which the last contender's threads stop spinning.
    """
    calls = {}
    for name, run in contenders.items():
        run()
        run()
        calls[name] = max(1, int(burst / timed(run)))
    times = {name: [] for name in contenders}
    gc.collect()
    for number in range(rounds):
        for name, run in list(contenders.items())[:: -1 if number % 2 else 1]:
            time.sleep(0.15)
            times[name].append(timed(run, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def paired(contenders, rounds, burst=0.004):
    """For each, the median of its time over the first one's in the same round.

    Many short turns show a difference of a few percent, which `race` loses in the machine's noise.
    With no pause between the turns, it is only for contenders that share their threads.
    """
    for run in 2 * contenders:
        run()
    calls, times = max(1, int(burst / timed(contenders[0]))), np.empty((rounds, len(contenders)))
    rng = np.random.default_rng(0)
    for own in times:
        for number in rng.permutation(len(contenders)):
            contenders[number]()  # brings its arrays back into the cache
            own[number] = timed(contenders[number], calls)
    return np.median(times[:, 0]), np.median(times[:, 1:] / times[:, :1], axis=0)


def timed(run, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def duration(seconds):
    seconds = float(f"{seconds:.3g}")
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def model(values, tensors, seed=0):
    """float32 arrays of equal size."""
    rng = np.random.default_rng(seed)
    return {
        f"layer{i}.w": rng.standard_normal(values // tensors, np.float32) for i in range(tensors)
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
