"""Recognises other libraries' configs, so that one message can show how ours is written."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from updaters.config import dl4j_json, registry
from updaters.config.base import coerce, plain
from updaters.config.clipping import GlobalNorm
from updaters.config.fields import to_whole_number
from updaters.config.problems import OTHER_NAMES
from updaters.config.text import is_sequence
from updaters.config.training import TrainingConfig
from updaters.config.updater import UpdaterConfig
from updaters.errors import ConfigError, listed

_Data = Mapping[Any, Any]
_DEEPSPEED_KEYS = {"train_batch_size", "train_micro_batch_size_per_gpu", "zero_optimization"}
_TRAINER_KEYS = {
    "optim",
    "lr_scheduler_type",
    "adam_beta1",
    "per_device_train_batch_size",
    "num_train_epochs",
}


_MATTERS = re.compile("^lr|learning_rate|warmup|schedul|decay|max_steps")
_TRAINER_DEFAULTS = {"learning_rate": 5e-5, "weight_decay": 0, "max_grad_norm": 1}


class _Found(NamedTuple):
    """What was recognised in another library's config."""

    what: str
    rule: object
    fields: _Data
    """The rule's, among others."""
    spares_vectors: bool = False
    """Whether biases and norms get no decay."""


def refusal(data: object, wanted: type, example: str) -> ConfigError | None:
    """For data that did not parse, if it is another library's."""
    if not isinstance(data, Mapping) or _is_ours(data) or not (found := _recognised(data)):
        return None
    example = f"{example}, to take an example that has none of its values"
    if wanted in (TrainingConfig, UpdaterConfig) and (ours := _rule(found)):
        if wanted is TrainingConfig:
            groups = [{"ndim": 1, "updater": {"weight_decay": 0}}]
            spared = {"groups": groups} if found.spares_vectors and ours.get("weight_decay") else {}
            ours = (
                {"updater": ours}
                | spared
                | _around({**_part(data, "trainer"), **data, **found.fields})
            )
        unread = listed(_unread(data, found, ours.get("updater", ours)))
        example = f"{json.dumps(ours)}. Check it: our defaults may differ"
        example += f", and it has nothing for {unread}" * bool(unread)
    return ConfigError(f"this looks like {found.what}. Ours is written like this: {example}.")


def _unread(data: _Data, found: _Found, rule: _Data) -> list[str]:
    """The keys that bear on the rate or the decay, and are not in `rule`."""
    return [
        key
        for key, value in {**data, **found.fields}.items()
        if value and _MATTERS.search(str(key)) and OTHER_NAMES.get(key, key) not in rule
    ]


def _is_ours(data: _Data) -> bool:
    """Then a stray key of another library's is one fault, which must not hide the others."""
    return "updater" in data or ("type" in data and "params" not in data)


def _part(data: _Data, key: str) -> _Data:
    return part if isinstance(part := data.get(key), Mapping) else {}


def _recognised(data: _Data) -> _Found | None:
    if dl4j_json.is_network(data):
        return _Found("a DL4J network, whose config `updaters check FILE --json` prints", None, {})
    inner = _part(data, "optimizer") or _part(data, "optimizer_config") or data
    if ("type" in inner and "params" in inner) or data.keys() & _DEEPSPEED_KEYS:
        rule, fields = inner.get("type"), {"weight_decay": 0, **_part(inner, "params")}
        decouples = str(rule).lower() == "adam" and fields.get("adam_w_mode", True)
        return _Found("a DeepSpeed config", "AdamW" if decouples else rule, fields)
    if "_target_" in inner or is_sequence(data.get("defaults")):
        return _Found("a Hydra config", str(inner.get("_target_")).rpartition(".")[2], inner)
    if "class_name" in inner or inner.keys() & {"beta_1", "global_clipnorm"}:
        rule = inner.get("class_name", inner.get("name"))
        return _Found("a Keras config", rule, _part(inner, "config") or inner)
    if data.keys() & _TRAINER_KEYS:
        fields = {str(x).removeprefix("adam_"): y for x, y in {**_TRAINER_DEFAULTS, **data}.items()}
        rule = str(data.get("optim", "adamw")).removeprefix("paged_").partition("_")[0]
        return _Found("Hugging Face's TrainingArguments", rule, fields, spares_vectors=True)
    if data.keys() & {"model_type", "architectures", "peft_type"}:
        return _Found("a Hugging Face model's config, which does not say how to train", None, {})
    return None


def _rule(found: _Found) -> dict[str, Any] | None:
    fields = {OTHER_NAMES.get(name, name): value for name, value in found.fields.items()}
    if is_sequence(betas := fields.get("betas")):
        fields |= zip(("beta1", "beta2"), betas, strict=False)
    known, name = registry.types_of("updater"), str(found.rule).lower()
    by_name = {x.lower(): x for x in known}
    if name == "sgd" and fields.get("momentum"):
        name = "momentum"
    if (tag := by_name.get(f"torch{name}") or by_name.get(name)) is None:
        return None
    rule = {"type": tag}
    for field in known[tag].model_fields:
        with suppress(KeyError, ConfigError):  # such as DeepSpeed's "auto"
            parsed = coerce(UpdaterConfig, {"type": tag, field: fields[field]})
            rule[field] = plain(getattr(parsed, field))
    return rule


def _around(data: _Data) -> dict[str, Any]:
    def clip(limit: Any) -> object:
        return GlobalNorm(max_norm=limit).to_dict()

    readers: dict[str, tuple[str, Callable[[Any], object]]] = dict.fromkeys(
        ("gradient_clipping", "max_grad_norm", "global_clipnorm", "gradient_clip_val"),
        ("clip", clip),
    )
    readers["gradient_accumulation_steps"] = "accumulate", lambda x: to_whole_number(x, least=2)
    found = {}
    for key, (field, read) in readers.items():
        with suppress(ConfigError):
            if data.get(key):
                found[field] = read(data[key])
    return found
