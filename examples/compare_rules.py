"""AdamW, Muon and SOAP on a small transformer, each at the best of three rates.

python examples/compare_rules.py [STEPS] [PICTURE]
"""

import sys
from pathlib import Path

from language_model import train
from matplotlib.figure import Figure

import updaters as up

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 500
PICTURE = sys.argv[2] if len(sys.argv) > 2 else "compare_rules.png"
CONFIGS = {"AdamW": "adamw.json", "Muon": "muon.json", "SOAP": "soap.json"}
RATES = (0.003, 0.01, 0.03)


def at_rate(config, peak):
    """With one schedule for every rule in it."""
    schedule = up.WarmupCosine(peak=peak, warmup_steps=STEPS // 20, total_steps=STEPS)
    everything = up.Group(match="*", updater={"learning_rate": schedule})
    return config.replace(groups=[*config.groups, everything])


figure = Figure(figsize=(8, 3), layout="constrained")
by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
print("rule   " + "".join(f"{rate:8}" for rate in RATES) + "  seconds")
for name, file in CONFIGS.items():
    config = up.TrainingConfig.load(Path(__file__).parent.parent / "config" / file).for_steps(STEPS)
    runs = {rate: list(train(at_rate(config, rate), STEPS)) for rate in RATES}
    best = min(runs, key=lambda rate: runs[rate][-1][2])
    steps, seconds, losses = zip(*runs[best], strict=True)
    print(
        f"{name:7}" + "".join(f"{run[-1][2]:8.3f}" for run in runs.values()) + f"{seconds[-1]:9.1f}"
    )
    by_steps.plot(steps, losses, label=f"{name} at {best}")
    by_seconds.plot(seconds, losses)
by_steps.set(xlabel="steps", ylabel="held-out loss, in nats per byte")
by_seconds.set(xlabel="seconds")
by_steps.legend()
figure.savefig(PICTURE, dpi=100)
