"""Resolves a config's groups into the settings of each parameter."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice

from updaters.config.base import fields_of
from updaters.config.clipping import Clip
from updaters.config.group import Group
from updaters.config.problems import Problem, invalid, problems_of
from updaters.config.regularization import Regularization
from updaters.config.slots import starts_at_weights
from updaters.config.training import TrainingConfig, stored_as
from updaters.config.updater import UpdaterConfig
from updaters.errors import MOST_LISTED, ConfigError, listed, suggest

_WILDCARD = re.compile(r"[*?\[]")
NEEDS_NAMES = (
    "the pattern {!r} needs named parameters, and these are only numbered. Give them by name: in "
    "torch, pass the model, or model=model beside its parameters."
)
NARROW = ("bfloat16", "float32")  # the state dtypes that can be narrower than the weights
_PLAIN_FIELDS = (
    "regularization",
    "learning_rate_scale",
    "frozen",
    "divide_by_batch",
    "maximize",
    "state_dtype",
)


@dataclass(frozen=True)
class Settings:
    """Everything that a config says about one parameter."""

    updater: UpdaterConfig
    regularization: tuple[Regularization, ...] = ()
    clip: Clip | None = None
    learning_rate_scale: float = 1.0
    frozen: bool = False
    divide_by_batch: bool = True
    maximize: bool = False
    groups: tuple[int, ...] = ()
    """The indices of the groups that matched."""
    clip_group: int | None = None
    """The group that set `clip`. A GlobalNorm spans the parameters that got it from one place."""
    state_dtype: str | None = None


def has_rate(settings: Settings) -> bool:
    return settings.updater.has_learning_rate and not settings.frozen


def matching(
    patterns: Iterable[str], names: Collection[str], aliases: Mapping[str, str] | None = None
) -> set[str]:
    """The names that match any pattern. A pattern without wildcards costs one look-up."""
    found: set[str] = set()
    for pattern in patterns:
        if _WILDCARD.search(pattern):
            found.update(name for name in names if fnmatchcase(name, pattern))
        elif pattern in names:
            found.add(pattern)
    if aliases:
        found.update(aliases[x] for x in matching(patterns, aliases) if aliases[x] in names)
    return found


def exactly(name: str) -> str:
    """The pattern that matches this name alone."""
    return _WILDCARD.sub(r"[\g<0>]", name)


def near_misses(
    patterns: Collection[str],
    names: Collection[str],
    tied: Mapping[str, str],
    aliases: Mapping[str, str],
) -> list[str]:
    """Advice on each pattern that matches nothing, but seems meant for a name that no other matches."""
    dead = list(islice((x for x in patterns if not matching([x], names, aliases)), MOST_LISTED))
    missed = set(names) - matching(patterns, names, aliases) if dead else set()
    advice = []
    for pattern in dead:
        if seconds := [x for x in matching([pattern], tied) if tied[x] in missed]:
            second = min(seconds)
            advice.append(f"{second!r} is tied to {tied[second]!r}: match that name.")
            continue
        for wider in (f"*{pattern}", f"{pattern}.*", f"*.{pattern}.*") if pattern else ():
            if found := matching([wider], missed):
                advice.append(
                    f"{pattern!r} has to match a whole name. For {min(found)!r}, write {wider!r}."
                )
                break
    return advice


def resolve(
    config: TrainingConfig,
    ndims: Mapping[str, int],
    tied: Mapping[str, str],
    aliases: Mapping[str, str],
    is_whole: bool = True,
) -> dict[str, Settings]:
    """Each parameter's settings. Parameters that match the same groups share one object.

    In a whole model, each group that is not optional must match something.
    """
    problems: list[Problem] = []
    matched: defaultdict[str, tuple[int, ...]] = defaultdict(tuple)
    for index, group in enumerate(config.groups):
        names = [
            name
            for name in matching(group.match or ["*"], ndims, aliases)
            if group.ndim is None or ndims[name] in group.ndim
        ]
        for name in names:
            matched[name] += (index,)
        if is_whole and not names and not group.optional and len(problems) <= MOST_LISTED:
            problems.append(Problem(("groups", index), _unmatched(group, ndims, tied, aliases)))
    by_groups = {}
    for groups, name in {matched[name]: name for name in ndims}.items():
        try:
            by_groups[groups] = apply_groups(config, groups)
        except ConfigError as error:
            problems += [Problem(path, f"for {name!r}, {why}") for path, why in problems_of(error)]
    if problems:
        raise invalid(problems)
    return {name: by_groups[matched[name]] for name in ndims}


def apply_groups(config: TrainingConfig, groups: tuple[int, ...]) -> Settings:
    settings = Settings(
        config.updater,
        config.regularization,
        config.clip,
        groups=groups,
        state_dtype=config.state_dtype,
    )
    for index in groups:
        group = config.groups[index]
        changes = {name: value for name, value in fields_of(group).items() if name in _PLAIN_FIELDS}
        if group.clip is not None:
            changes |= {"clip": group.clip or None, "clip_group": index}
        if isinstance(group.updater, UpdaterConfig):
            changes["updater"] = group.updater
        elif group.updater is not None:
            try:
                changes["updater"] = settings.updater.replace(**group.updater)
            except ConfigError as error:
                faults = [fault.under("groups", index, "updater") for fault in problems_of(error)]
                raise invalid(faults) from None
        settings = replace(settings, **changes)
    # A rounded copy of the weights would pull them towards it, by far more than a step moves them.
    narrows = (stored := stored_as(config)) is not None and stored.narrow_starts
    if settings.state_dtype in NARROW and starts_at_weights(settings.updater) and not narrows:
        return replace(settings, state_dtype=None)
    return settings


def has_letters(names: Iterable[str]) -> bool:
    return any(letter.isalpha() for name in names for letter in name)


def _unmatched(
    group: Group, names: Collection[str], tied: Mapping[str, str], aliases: Mapping[str, str]
) -> str:
    if group.match and has_letters(group.match) and not has_letters(names):
        return NEEDS_NAMES.format(group.match[0])
    selectors = [f"match {listed(group.match)}"] if group.match else []
    selectors += [f"ndim {list(group.ndim)}"] if group.ndim else []
    hint = ""
    if group.match and not matching(group.match, names, aliases):
        hint = " ".join(near_misses(group.match, names, tied, aliases)) or suggest(
            group.match[0], names
        )
    return (
        f"this group ({', '.join(selectors)}) matches no parameter. {hint} "
        'Set "optional": true if that is intended.'
    )
