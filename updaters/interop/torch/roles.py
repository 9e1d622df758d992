"""Each parameter's role and axes, from its module's type and what the model says of itself."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from updaters.arrays import Shape
from updaters.config.structure import Structure
from updaters.interop.torch.names import Model, clean_names
from updaters.state.roles import structures_of
from updaters.state.roles.found import Found

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_OUTPUTS_FIRST = (nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OUTPUTS_SECOND = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original(\d*)$")


def structures(model: Model, shapes: Mapping[str, Shape]) -> dict[str, Structure]:
    """The role and axes of each parameter in `shapes`. Empty without the module: names must then tell."""
    if (root := model.module) is None:
        return {}
    paths = list(root.named_parameters(remove_duplicate=False))
    modules, owners = dict(root.named_modules(remove_duplicate=False)), {}
    for path, name in clean_names(root, paths).items():
        owners[name] = modules.get(_as_declared(path).rpartition(".")[0])
    # Tied names are looked at too: a head that shares the embedding's weight is still the head.
    plain, known = {}, {}
    for name, tensor in model.parameters.items():
        plain[name] = own = (
            _as_declared(name) if _as_declared(name) not in model.parameters else name
        )
        owner, shape = owners.get(name), shapes.get(model.names[tensor], shapes.get(name))
        if isinstance(owner, nn.Linear) and own.endswith("weight") and len(shape or ()) < 2:
            shape = owner.out_features, owner.in_features  # it is lazy, or quantized
        if shape is not None:
            known[own] = shape, owner, tensor
    patches = {
        x
        for module in modules.values()
        if type(module).__name__ == "PatchEmbed"
        for x in module.children()
    }
    tables = {id(x) for _, owner, x in known.values() if isinstance(owner, _TABLES)}
    heads = {id(x) for head in _declared_heads(root) for x in head.parameters()}
    found = structures_of(
        {name: shape for name, (shape, _, _) in known.items()},
        lambda each: _read(each, known[each.name][1], patches),
        [name for name, (_, _, x) in known.items() if id(x) in heads],
    )
    result = {name: found[plain[name]] for name in shapes}
    for name, structure in result.items():
        if id(model.parameters[name]) in tables and structure.role in ("head", "matrix"):
            result[name] = next(
                found[x]
                for x, y in known.items()
                if y[2] is model.parameters[name] and isinstance(y[1], _TABLES)
            )
    return result


def _as_declared(name: str) -> str:
    """A parametrized weight's name as its module declares it. weight_norm's first part is the gain."""
    return _PARAMETRIZED.sub(lambda found: found[1] + "_g" * (found[2] == "0"), name)


def _declared_heads(root: nn.Module) -> Iterator[nn.Module]:
    """The output layers that a transformers or timm model names as such."""
    for module in root.modules():
        for getter in ("get_output_embeddings", "get_classifier"):
            if hasattr(type(module), getter):
                with suppress(AttributeError, NotImplementedError, TypeError):
                    given = getattr(module, getter)()
                    each = given if isinstance(given, tuple | list) else [given]
                    yield from (x for x in each if isinstance(x, nn.Module))


def _read(each: Found, owner: Any, patches: set[nn.Module]) -> bool:
    """Set a parameter's role from its module's type. Returns False if the type does not settle it."""
    kind, ndim = type(owner).__name__, len(each.shape)
    is_weight = each.leaf in ("weight", "weight_v", "weight_orig") and ndim > 1
    if is_weight and (isinstance(owner, _TABLES) or (owner in patches and each.reads_pixels)):
        each.be("embedding", (0,))
    elif is_weight and isinstance(owner, _OUTPUTS_FIRST):
        each.be("matrix", (0,))
    elif is_weight and (isinstance(owner, _OUTPUTS_SECOND) or kind == "Conv1D"):  # GPT-2's
        each.be("matrix", (1,))
    elif (
        each.leaf == "weight_g"
        or re.search(r"Norm(Act)?(\dd)?$", kind)
        or isinstance(owner, nn.LayerNorm)
    ):
        each.be("norm")
    else:
        is_stack = re.search("Expert|MoE|Moe", kind) or any("experts" in x for x in each.path[-1:])
        if is_stack and ndim == (2 if "bias" in each.leaf else 3):
            each.stack()
        return False
    return True
