"""The rules that take sums or multiply matrices, against runs recorded from their peers."""

import numpy as np
import pytest
from helpers import case_name, cases

import updaters as up

FIELDS = {
    "lr": "learning_rate", "eps": "epsilon", "caution": "cautious", "d0": "initial_estimate",
    "use_bias_correction": "bias_correction", "adjust_lr_fn": "adjust_learning_rate",
    "beta": "momentum", "precondition_frequency": "precondition_every",
    "max_precondition_dim": "max_precondition_size",
}  # fmt: skip
TYPES = {"AdamWLegacy": "AdamW", "contrib.muon": "Muon", "adaptive_clip_grad, then SGD": "Sgd"}


def config_of(case):
    fields = {FIELDS.get(key, key): value for key, value in case["hyper"].items()}
    fields.update(zip(("beta1", "beta2"), fields.pop("betas", ()), strict=False))
    if fields.get("ns_coefficients") == "original":
        del fields["ns_coefficients"]
    if case["name"] == "muon_stack":
        fields["matrices"] = "stack"
    clip = None
    if "clip_factor" in fields:
        clip = up.AdaptiveClip(threshold=fields.pop("clip_factor"), epsilon=fields.pop("clip_eps"))
    return {
        "updater": {"type": TYPES.get(case["optimizer"], case["optimizer"]), **fields},
        "clip": clip,
    }


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("case", cases("modern"), ids=case_name)
def test_a_recorded_run(case, order, backend):
    def arrays(flat):
        return {
            name: np.reshape(flat[name], shape).copy(order)
            for name, shape in case["shapes"].items()
        }

    opt, compared = up.Optimizer(config_of(case), arrays(case["params0"])), []
    for number, step in enumerate(case["steps"], start=1):
        opt.step(arrays(step))
        if str(number) in case["params"]:
            compared.append(str(number))
            for name, expected in arrays(case["params"][str(number)]).items():
                np.testing.assert_allclose(opt.params[name], expected, **case["tolerance"])
    assert compared == list(case["params"])
