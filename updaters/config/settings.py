"""Resolves a config's groups into the settings of each parameter."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice

from updaters.config.base import fields_of
from updaters.config.clipping import AdaptiveClip, Clip
from updaters.config.constraints import Constraint, NormConstraint
from updaters.config.group import Group
from updaters.config.matrix import takes_batches, with_axes
from updaters.config.problems import Problem, invalid, problems_of
from updaters.config.regularization import L2, Regularization, WeightDecay
from updaters.config.schedule import peak_of, stated_peak
from updaters.config.slots import starts_at_weights
from updaters.config.structure import FIRST_AXIS, Axes, Structure
from updaters.config.traced import substituted
from updaters.config.training import Ema, TrainingConfig, stored_as
from updaters.config.updater import UpdaterConfig, overrides, rate_of
from updaters.errors import MOST_LISTED, ConfigError, listed, suggest

_WILDCARD = re.compile(r"[*?\[]")
NEEDS_NAMES = (
    "the pattern {!r} needs named parameters, and these are only numbered. Give them by name: in "
    "torch, pass the model, or model=model beside its parameters."
)
_NEEDS_STRUCTURE = (
    "{} needs to know the model, and these parameters are only numbered. Give them by name, or "
    "give roles=. In torch, pass the model, or model=model beside its parameters."
)
_NO_DEPTH = (
    "{!r} has no one depth, as where layers are stacked under scan. Leave it out of this group, and "
    "give it a learning_rate_scale."
)
NARROW = ("bfloat16", "float32")  # the state dtypes that can be narrower than the weights
_PLAIN_FIELDS = (
    "regularization",
    "constraints",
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
    depth: int = 0
    """The power of `layer_decay` that `learning_rate_scale` has in it."""
    axes: Axes = FIRST_AXIS
    """The parameter's axes, if its rule, its clip or a constraint reads them."""
    constraints: tuple[Constraint, ...] = ()
    ema: Ema | None = None
    peak_rate: float = 1.0
    """What corrected decay divides the rate by."""

    @property
    def takes_norms(self) -> bool:
        """Whether its clip or a constraint takes norms within the parameter."""
        return isinstance(self.clip, AdaptiveClip) or any(
            isinstance(x, NormConstraint) for x in self.constraints
        )

    @property
    def kind(self) -> tuple[tuple[int, ...], int]:
        """A key that is equal for parameters with the same rate and fields under one config."""
        return self.groups, self.depth


def coupled_decay(settings: Settings) -> float | None:
    """What torch's SGD and Adam call their weight decay. None if the regularization is another."""
    match settings.regularization:
        case ():
            return 0.0
        case (L2(coefficient=float(coefficient)),):
            return coefficient
    return None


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
    model: Mapping[str, tuple[int, Structure]],
    tied: Mapping[str, str],
    aliases: Mapping[str, str],
    is_whole: bool = True,
) -> dict[str, tuple[Settings, Axes]]:
    """Each parameter's settings and axes, from its ndim and its structure. Equal ones share an object.

    In a whole model, each group that is not optional must match something.
    """
    problems: list[Problem] = []
    axes = {name: structure.axes for name, (_, structure) in model.items()}
    matched: defaultdict[str, tuple[int, ...]] = defaultdict(tuple)
    # Those that set axes go first, since axes decide what `ndim` selects.
    for index, group in sorted(enumerate(config.groups), key=lambda item: item[1].axes is None):
        if (group.role or group.layer_decay) and is_whole and _is_nameless(model):
            why = _NEEDS_STRUCTURE.format("role" if group.role else "layer_decay")
            problems.append(Problem(("groups", index), why))
            break
        names = [
            name
            for name in matching(group.match or ["*"], model, aliases)
            if (group.ndim is None or axes[name].ndim(model[name][0]) in group.ndim)
            and (group.role is None or (model[name][1].role or "other") in group.role)
        ]
        for name in sorted(names) if group.axes else names:
            matched[name] += (index,)
            try:
                axes[name] = (
                    group.axes.applied(axes[name], model[name][0]) if group.axes else axes[name]
                )
            except ConfigError as error:
                problems.append(Problem(("groups", index, "axes"), f"for {name!r}, {error}"))
        if is_whole and not names and not group.optional and len(problems) <= MOST_LISTED:
            problems.append(Problem(("groups", index), _unmatched(group, model, tied, aliases)))
    by_groups: dict[tuple[int, ...], Settings] = {}
    for groups, name in {matched[name]: name for name in model}.items():
        try:
            by_groups[groups] = apply_groups(config, tuple(sorted(groups)))
        except ConfigError as error:
            problems += [Problem(path, f"for {name!r}, {why}") for path, why in problems_of(error)]
    if problems:
        raise invalid(problems)
    found, known, alike = {}, {}, dict[object, Settings]()
    for name, (_, structure) in model.items():
        if (key := (matched[name], axes[name], structure.depth)) not in known:
            settings = _fitted(
                config, by_groups[matched[name]], name, structure._replace(axes=axes[name])
            )
            known[key] = alike.setdefault((settings.kind, settings.axes), settings), axes[name]
        found[name] = known[key]
    return found


def _is_nameless(model: Mapping[str, tuple[int, Structure]]) -> bool:
    return not has_letters(model) and all(
        x.role in (None, "other") and not x.is_stated for _, x in model.values()
    )


def _fitted(
    config: TrainingConfig, settings: Settings, name: str, structure: Structure
) -> Settings:
    """The settings for a parameter of this depth and these axes."""
    decays = [(x, decay) for x in settings.groups if (decay := config.groups[x].layer_decay)]
    if decays and decays[-1][1] != 1 and not settings.frozen:
        if structure.depth is None:
            raise invalid(
                [Problem(("groups", decays[-1][0], "layer_decay"), _NO_DEPTH.format(name))]
            )
        settings = replace(settings, depth=structure.depth)
        settings = replace(settings, learning_rate_scale=rate_scale(config, settings))
    if is_corrected(settings):
        peak = peak_of(rate_of(settings.updater)) * settings.learning_rate_scale
        settings = replace(settings, peak_rate=peak or 1.0)
    by_unit = isinstance(settings.clip, AdaptiveClip) and settings.clip.axis is None
    by_unit |= any(getattr(x, "axes", ()) is None for x in settings.constraints)
    # A "stack" says outright where its matrices are.
    rule = settings.updater
    reads_axes = takes_batches(rule) and getattr(rule, "matrices", None) != "stack"
    if (by_unit or reads_axes) and structure.axes != FIRST_AXIS and not settings.frozen:
        rule = with_axes(rule, structure.axes) if reads_axes else rule
        return replace(settings, updater=rule, axes=structure.axes)
    return settings


def rate_scale(config: TrainingConfig, settings: Settings) -> float:
    """The last `learning_rate_scale` of its groups, times their last `layer_decay` for each layer."""
    scale = decay = 1.0
    for group in (config.groups[x] for x in settings.groups):
        scale = scale if group.learning_rate_scale is None else group.learning_rate_scale
        decay = decay if group.layer_decay is None else group.layer_decay
    return scale * decay**settings.depth


def is_corrected(settings: Settings) -> bool:
    """Whether it has corrected weight decay."""
    modes = (x.mode for x in settings.regularization if isinstance(x, WeightDecay))
    return not settings.frozen and "corrected" in modes


def apply_groups(config: TrainingConfig, groups: tuple[int, ...]) -> Settings:
    settings = Settings(
        config.updater,
        config.regularization,
        config.clip,
        groups=groups,
        state_dtype=config.state_dtype,
        ema=config.ema,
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
    if not settings.frozen:
        _check_parts_fit(settings)
    # A rounded copy of the weights would pull them towards it, by far more than a step moves them.
    narrows = (stored := stored_as(config)) is not None and stored.narrow_starts
    if settings.state_dtype in NARROW and starts_at_weights(settings.updater) and not narrows:
        return replace(settings, state_dtype=None)
    return settings


def _check_parts_fit(settings: Settings) -> None:
    rule = settings.updater
    rate = rate_of(rule) if rule.has_learning_rate else 0.0
    if is_corrected(settings) and not stated_peak(substituted(rate, lambda _: 1.0)):
        why = (
            f"corrected decay needs the peak of {rule.type}'s rate, and the config states none above 0. "
            'Give a schedule of your own a field "peak", or use the mode "plain".'
        )
        raise invalid([Problem(("regularization",), why)])
    if settings.constraints and overrides(type(rule), "evaluation_weight"):
        why = (
            f"{rule.type} is evaluated at other weights than it trains, which no constraint would "
            "bound. Give these parameters another rule."
        )
        raise invalid([Problem(("groups", settings.groups[-1]), why)])


def has_letters(names: Iterable[str]) -> bool:
    return any(letter.isalpha() for name in names for letter in name)


def _unmatched(
    group: Group, names: Collection[str], tied: Mapping[str, str], aliases: Mapping[str, str]
) -> str:
    if group.match and has_letters(group.match) and not has_letters(names):
        return NEEDS_NAMES.format(group.match[0])
    selectors = [f"match {listed(group.match)}"] if group.match else []
    selectors += [f"ndim {list(group.ndim)}"] if group.ndim else []
    selectors += [f"role {listed(group.role)}"] if group.role else []
    hint = ""
    if group.match and not matching(group.match, names, aliases):
        hint = " ".join(near_misses(group.match, names, tied, aliases)) or suggest(
            group.match[0], names
        )
    return (
        f"this group ({', '.join(selectors)}) matches no parameter. {hint} "
        'Set "optional": true if that is intended.'
    )
