"""Checks and times the library on a GPU, and writes one report: python -m benchmarks.card

It needs torch and the library, and nothing else. Each part runs in a process of its own, within a
limit, so that a crash or a hang costs only that part. The limits add up to under 8 minutes.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import updaters as up
from benchmarks import card_checks, card_timings
from benchmarks.harness import free_port

# Each part, and its limit in seconds. The checks run side by side, and the timings alone.
CHECKS = {
    "rules": card_checks.rules,
    "features": card_checks.features,
    "resume": card_checks.resume,
    "ranks": card_checks.ranks,
}
TIMINGS = {"adamw": card_timings.adamw, "muon": card_timings.muon}
CHECKS_LIMIT, TIMING_LIMIT = 270, 90


def started(name, device, log):
    command = ["-m", "benchmarks.card", "--part", name, "--device", device]
    if name == "ranks":
        ranks = torch.cuda.device_count() if device == "cuda" else 2
        options = (
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        )
        command = ["-m", "torch.distributed.run", *options, *command]
    return subprocess.Popen(
        [sys.executable, "-u", *command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        stdout=log,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def outcome(process, deadline):
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "ran out of time"


def run_parts(names, device, limit, report):
    logs = {name: report.with_suffix(f".{name}.log") for name in names}
    deadline, running = time.monotonic() + limit, {}
    for name, log in logs.items():
        with log.open("w") as file:
            running[name] = started(name, device, file)
    results = {name: outcome(process, deadline) for name, process in running.items()}
    with report.open("a") as file:
        for name, log in logs.items():
            print(f"{name}: {results[name]}", flush=True)
            file.write(
                f"\n## {name}: {results[name]}\n\n{log.read_text(errors='replace')[-20_000:]}"
            )
            log.unlink()
    return [*results.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("card-report.md"))
    parser.add_argument(
        "--device", default="cuda", help="cpu tries the command itself, at small sizes"
    )
    parser.add_argument(
        "--part", choices=[*CHECKS, *TIMINGS], help="run only this one, and print it"
    )
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        return "torch sees no card."
    if given.part:
        return (CHECKS | TIMINGS)[given.part](given.device)
    card = torch.cuda.get_device_name() if given.device == "cuda" else "No card"
    versions = (
        f"updaters {up.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    given.report.write_text(f"# {card}\n\n{versions}\n")
    results = run_parts(CHECKS, given.device, CHECKS_LIMIT, given.report)
    for name in TIMINGS:
        results += run_parts([name], given.device, TIMING_LIMIT, given.report)
    print(f"wrote {given.report}")
    return int(set(results) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
