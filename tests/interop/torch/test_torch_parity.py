"""Programs that must end alike under torch's AdamW and under ours."""

import copy
import io
import pickle
from collections import defaultdict

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as dcp
from torch_models import Net, assert_same, fit

import updaters as up
from updaters.interop import torch as ut

MAKERS = (
    lambda params, model=None: optim.AdamW(params, 0.01),
    lambda params, model=None: ut.Optimizer(params, up.AdamW(learning_rate=0.01), model=model),
)


def through_a_file(data):
    torch.save(data, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def set_data(parameter, values):
    parameter.data = values


def as_a_column(model, optimizer):
    table = torch.zeros(4, 3).double()
    table[:, 1] = model.first.bias.data
    model.first.bias.data = table[:, 1]


def as_a_negated_view(model, optimizer):
    model.first.bias.data = torch._neg_view(-model.first.bias.data)


def swap_for_a_copy(model, optimizer):
    old, model.first.bias = model.first.bias, nn.Parameter(model.first.bias.detach().clone())
    params = optimizer.param_groups[0]["params"]
    params[[x is old for x in params].index(True)] = model.first.bias
    optimizer.state[model.first.bias] = optimizer.state.pop(old)


def resume_twice(model, optimizer):
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    for _ in range(2):
        fit(model, optimizer, [7])
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(through_a_file(saved[1]))


def edit_a_state_dict(model, optimizer):
    saved = through_a_file(optimizer.state_dict())
    saved["param_groups"][0].update(lr=0.2, betas=(0.5, 0.6))
    saved["state"][0]["step"].fill_(9)
    saved["state"][1]["exp_avg"] = torch.ones(4).double()
    del saved["state"][2]
    optimizer.load_state_dict(saved)


def set_aside_and_put_back(model, optimizer):
    state = optimizer.state.pop(model.first.bias)
    fit(model, optimizer, [8, 9])
    optimizer.state[model.first.bias] = state


def moments(model, optimizer):
    return optimizer.state[model.first.bias]


EDITS = {
    "assign data": lambda m, o: set_data(m.first.bias, m.first.bias.data * 2),
    "transpose data": lambda m, o: set_data(m.first.weight, m.first.weight.data.t()),
    "memory format": lambda m, o: m.to(memory_format=torch.contiguous_format),
    "shared memory": lambda m, o: m.share_memory(),
    "one vector": lambda m, o: nn.utils.vector_to_parameters(
        torch.linspace(-1, 1, 70).double(), m.parameters()
    ),
    "a column": as_a_column,
    "a negated view": as_a_negated_view,
    "another tensor": swap_for_a_copy,
    "freeze": lambda m, o: m.first.requires_grad_(False),
    "clear": lambda m, o: o.state.clear(),
    "new state": lambda m, o: setattr(o, "state", defaultdict(dict)),
    "del": lambda m, o: o.state.__delitem__(m.first.bias),
    "empty": lambda m, o: moments(m, o).clear(),
    "zero_": lambda m, o: moments(m, o)["exp_avg"].zero_(),
    "assign a slot": lambda m, o: moments(m, o).update(exp_avg=torch.ones(4).double()),
    "re-point a slot": lambda m, o: set_data(moments(m, o)["exp_avg"], torch.ones(4).double()),
    "assign step": lambda m, o: moments(m, o).update(step=torch.tensor(50.0)),
    "step in place": lambda m, o: moments(m, o)["step"].zero_(),
    "maximize": lambda m, o: o.param_groups[0].update(maximize=True),
    "hyperparameters": lambda m, o: o.param_groups[0].update(
        betas=[0.5, 0.6], eps=0.1, weight_decay=0
    ),
    "tensor lr": lambda m, o: o.param_groups[0].update(lr=torch.tensor(0.125).double()),
    "leave a group": lambda m, o: o.param_groups[0]["params"].pop(0),
    "new groups": lambda m, o: setattr(o, "param_groups", [{**o.param_groups[0], "lr": 0.3}]),
    "resume": resume_twice,
    "set aside": set_aside_and_put_back,
    "edited state dict": edit_a_state_dict,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_in_mid_run_takes_effect_and_is_saved(edit, path, recwarn):
    theirs, ours = models = Net(), Net()
    for model, make in zip(models, MAKERS, strict=True):
        fit(model, optimizer := make(model.parameters(), model), range(3))
        edit(model, optimizer)
        if model is ours:
            optimizer.save(path)
        fit(model, optimizer, range(3, 6))
    assert_same(ours, theirs)
    if edit not in (EDITS["freeze"], EDITS["leave a group"]):
        (optimizer := MAKERS[1]((resumed := Net()).parameters(), resumed)).restore(path)
        for got, expected in zip(
            fit(resumed, optimizer, range(3, 6)).parameters(), theirs.parameters(), strict=True
        ):
            torch.testing.assert_close(got, expected, rtol=0, atol=1e-12)


def given_groups(make):
    model = Net()
    groups = [
        {"params": model.conv.parameters(), "lr": 0.1, "betas": (0.5, 0.7), "name": "conv"},
        {"params": []},
        {"params": [*model.norm.parameters()], "eps": 0.1, "weight_decay": 0.0},
    ]
    fit(model, optimizer := make(groups), range(2))
    optimizer.add_param_group({"params": model.first.weight, "lr": 0.05})
    assert [group.get("name") for group in optimizer.param_groups] == ["conv", None, None, None]
    return fit(model, optimizer, range(2, 5))


def unfreezing(make):
    model = Net()
    model.conv.requires_grad_(False)
    fit(model, optimizer := make(model.parameters()), range(3))
    assert model.conv.weight not in optimizer.state
    model.conv.requires_grad_(True)
    return fit(model, optimizer, range(3, 6))


def two_optimizers(make):
    model = Net()
    first, second = make(model.parameters()), make(model.conv.parameters())
    for step in range(3):
        fit(fit(model, first, [step]), second, [step])
    return model


def a_tensor_rate_under_a_scheduler(make):
    optimizer = make([{"params": (model := Net()).parameters(), "lr": torch.tensor(0.25).double()}])
    return fit(model, optimizer, range(4), optim.lr_scheduler.ExponentialLR(optimizer, 0.5))


def copies(make):
    fit(model := Net(), optimizer := make(model.parameters()), range(2))
    optimizer.param_groups[0]["eps"] = 0.1
    for duplicate in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        old, (model, optimizer) = (model, optimizer), duplicate((model, optimizer))
        fit(*old, [9])
        fit(model, optimizer, range(2))
    return model


def get_and_set_state_dict(make, **options):
    def start():
        model = Net()
        model.unused.requires_grad_(False)
        model.second.weight = nn.Parameter(model.second.weight.detach().clone())
        return model, make(model.parameters())

    options = dcp.StateDictOptions(**options)
    fit(*(first := start()), range(3))
    first[1].param_groups[0]["lr"] = 0.3
    weights, state = copy.deepcopy(dcp.get_state_dict(*first, options=options))
    dcp.set_state_dict(
        *(second := start()), model_state_dict=weights, optim_state_dict=state, options=options
    )
    return fit(*second, range(3, 5))


def flattened_state_dict(make):
    return get_and_set_state_dict(make, flatten_optimizer_state_dict=True)


def odd_gradients(make):
    model = nn.ParameterList(torch.linspace(-1, 1, 6).view(2, 3).double() for _ in range(6))
    optimizer, g = make(model.parameters()), torch.linspace(1, 2, 6).view(2, 3).double()
    zeros = torch.autograd.grad(torch.sgn(torch.cat([model[0], model[1]])).sum(), model[:2])
    odd = [
        torch._neg_view(g),
        g.t().contiguous().t(),
        g[:1].expand(2, 3),
        torch.complex(g, g).conj().imag,
    ]
    for parameter, gradient in zip(model, [*zeros, *odd], strict=True):
        for other in model:
            other.grad = g.clone()
        optimizer.step()  # each odd one then comes alone, after a step that found all plain
        parameter.grad = gradient
        optimizer.step()
    return model


def complex_parameters(make):
    torch.manual_seed(0)
    model = nn.ParameterList(
        torch.randn(shape, dtype=torch.cdouble) for shape in ((2, 3), (), (3, 2))
    )
    model[2].data = model[2].data.t().contiguous().t()
    optimizer = make(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        ((model[0] @ model[2] * model[1] - 1).abs().sum()).backward()
        optimizer.step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.state[model[0]]["exp_avg"].dtype == torch.cdouble
    return model


def mixed_dtypes(make):
    model = Net()
    model.extra = nn.ParameterList(
        nn.Parameter(torch.ones(3).to(dtype), requires_grad=False)
        for dtype in (torch.bfloat16, torch.int8, torch.bool, torch.float8_e4m3fn)
    )
    model.unused.float()
    fit(model, optimizer := make(model.parameters()), range(2))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    del model.extra
    return fit(model, optimizer, range(2, 4))


def lazy_modules(make):
    torch.manual_seed(0)
    optimizer = make((model := nn.LazyLinear(2, dtype=torch.float64)).parameters())
    for _ in range(3):
        model(torch.ones(3).double()).square().sum().backward()
        optimizer.step()
    return model


def growing_by_hand(make):
    model = nn.ParameterList([torch.ones(2, 2).double()])
    optimizer = make(model.parameters())
    for _ in range(3):
        model[0].cos().sum().backward()
        optimizer.step()
        state = optimizer.state.pop(model[0])
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = torch.cat([state[key], torch.zeros(1, 2)])
        model[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(
            torch.cat([model[0], model[0][:1]])
        )
        optimizer.state[model[0]] = state
    return model


def stepping_inside_backward(make):
    model = Net()
    optimizers = {parameter: make([parameter]) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    for step in range(3):
        model(step).backward()
    return model


def a_compiled_step(make):
    optimizer = make((model := Net()).parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for number in range(2):
        model(number).backward()
        step()
    return model


def two_groups(model, flipped=False):
    named = list(model.named_parameters())
    groups = [
        {"params": named[::2], "weight_decay": 0.5, "name": "a"},
        {"params": named[1::2], "lr": 0.1},
    ]
    return groups[::-1] if flipped else groups


def moving_between_groups(make):
    fit(
        model := Net(),
        optimizer := make([*two_groups(model), {"params": [], "param_names": []}]),
        range(2),
    )
    first, second, _ = optimizer.param_groups
    first["params"].append(second["params"].pop(0))
    fit(model, optimizer, range(2), optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.param_groups[2]["params"].append(optimizer.param_groups[0]["params"].pop(0))
    fit(model, optimizer, range(2))
    optimizer.param_groups.clear()
    optimizer.defaults["eps"] = 0.1
    optimizer.add_param_group({"params": model.named_parameters()})
    return fit(model, optimizer, range(2))


PROGRAMS = [
    moving_between_groups,
    given_groups, unfreezing, two_optimizers, a_tensor_rate_under_a_scheduler, copies,
    get_and_set_state_dict, flattened_state_dict, odd_gradients, complex_parameters, mixed_dtypes,
    lazy_modules, growing_by_hand, stepping_inside_backward,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_ends_alike(program):
    theirs, ours = map(program, MAKERS)
    assert_same(ours, theirs)


def test_a_compiled_step_runs_as_a_plain_one():
    model = Net()
    optimizer = MAKERS[0](model.parameters())
    for number in range(2):
        model(number).backward()
        optimizer.step()
    assert_same(a_compiled_step(MAKERS[1]), model)


@pytest.mark.parametrize("way", ["torch's dict", "our dict", "checkpoint", "flipped", "rebuild"])
def test_the_groups_come_back_as_they_were(way, path, recwarn):
    def scheduled(optimizer):
        return optim.lr_scheduler.LambdaLR(
            optimizer, [lambda step: 0.9**step, lambda step: 0.5**step]
        )

    fit(theirs := Net(), reference := MAKERS[0](two_groups(theirs)), range(2))
    fit(model := Net(), optimizer := MAKERS[1](two_groups(model), model), range(2))
    optimizer.save(path)
    if way == "rebuild":
        new, _ = optimizer.rebuild(dict(model.named_parameters()))
    else:
        new = MAKERS[1](
            two_groups(model, flipped=True) if way == "flipped" else model.named_parameters(), model
        )
    if "dict" in way:
        new.load_state_dict(
            through_a_file((reference if "torch" in way else optimizer).state_dict())
        )
    elif way != "rebuild":
        new.restore(path)
    new.param_groups[:] = new.param_groups[:: -1 if way == "flipped" else 1]
    assert [group.get("name") for group in new.param_groups] == ["a", None]
    assert_same(
        fit(model, new, range(3), scheduled(new)),
        fit(theirs, reference, range(3), scheduled(reference)),
    )


TWINS = [
    (optim.AdamW, {"amsgrad": True}, up.AdamW(amsgrad=True)),
    (optim.Adam, {}, up.Adam(epsilon_mode="corrected")),
    (optim.SGD, {"momentum": 0.8}, up.Momentum(momentum=0.8)),
    (optim.SGD, {}, up.Sgd()),
    (optim.RMSprop, {"centered": True}, up.TorchRMSprop(centered=True)),
    (optim.Adagrad, {}, up.TorchAdagrad()),
    (optim.Adadelta, {}, up.TorchAdadelta()),
    (optim.Adamax, {}, up.TorchAdamax()),
    (optim.RAdam, {}, up.RAdam()),
    (optim.NAdam, {}, up.TorchNAdam()),
    (optim.Adafactor, {}, up.Adafactor()),
]


@pytest.mark.parametrize(("kind", "options", "rule"), TWINS, ids=[x[2].type for x in TWINS])
def test_each_side_loads_the_others_state_dict(kind, options, rule):
    unbroken, model = Net(), Net()
    fit(unbroken, kind(unbroken.parameters(), lr=0.02, **options), range(10))
    optimizer = kind(model.parameters(), lr=0.02, **options)
    for turn in range(5):
        fit(model, optimizer, [2 * turn, 2 * turn + 1])
        saved = through_a_file(optimizer.state_dict())
        optimizer = kind(model.parameters()) if turn % 2 else ut.Optimizer(model, rule)
        optimizer.load_state_dict(saved)
    # torch's NAdam keeps a product in float32, where we keep it in float64.
    assert_same(model, unbroken, 1e-8 if kind is optim.NAdam else 1e-13)
    assert kind is optim.SGD or optimizer.inner.iteration == 10
