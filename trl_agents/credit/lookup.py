"""Resolves a credit method by name or function, builds its settings, and validates what it returns."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from trl_agents._utils.references import NamedFunction, import_object
from trl_agents.credit.graph_methods import crbc, graphgpo
from trl_agents.credit.hgpo import hgpo
from trl_agents.credit.methods import gigpo, grpo, rloo, shadow, shadow_plus
from trl_agents.credit.protocol import Credit, CreditMethod, CreditSettings
from trl_agents.credit.shadow import Floats
from trl_agents.episodes import Episode

# These methods need only the current group.
METHODS: dict[str, Callable] = {one.__name__: one for one in (shadow, gigpo, grpo, rloo, hgpo, graphgpo, crbc)}
SHADOW_PLUS = "shadow_plus"
BUILT_IN = (*METHODS, SHADOW_PLUS)
# Each method's published defaults, where they differ from those of `CreditSettings`.
_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "hgpo": {"scale_rewards": "group"},
    "graphgpo": {"scale_rewards": "group"},
    "crbc": {"gamma": 0.98, "step_advantage_weight": 5.0},
}
TERMS = ("value", "step_advantage", "episode_advantage")
_SHARED = [setting.name for setting in fields(CreditSettings)]


def label_of(method: str) -> str:
    """Return a method's display name, such as "GiGPO"."""
    labels = ("SHADOW", "GiGPO", "GRPO", "RLOO", "HGPO", "GraphGPO", "CRBC", "PPO")
    return {label.lower(): label for label in labels}.get(method, method.rpartition(":")[2])


def find_method(method: str | CreditMethod, setting: str = "method") -> str:
    """Return a built-in method's name, or a user's function as a `NamedFunction`. A reference is imported."""
    if isinstance(method, NamedFunction) or (isinstance(method, str) and method in BUILT_IN):
        return method
    name = method if isinstance(method, str) and ":" in method else None
    function = import_object(name) if name else method
    if not callable(function):
        raise ValueError(
            f"`{setting}` is {method!r:.80}. Use one of {', '.join(map(repr, BUILT_IN))}, a function, or "
            '"module:name".'
        )
    return NamedFunction.of(function, name)


def make_settings(method: str | CreditMethod = "shadow", **given: Any) -> CreditSettings:
    """Return validated settings. A setting that is absent or None gets the method's default."""
    name = find_method(method)
    given = {setting: value for setting, value in given.items() if value is not None}
    if isinstance(given.get("scale_rewards"), bool):
        given["scale_rewards"] = "group" if given["scale_rewards"] else "none"
    settings = CreditSettings(name, **_METHOD_DEFAULTS.get(name, {}) | given)
    _keywords(settings)
    try:
        json.dumps(settings.options, default=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The options of {name} are stored as JSON, so they must be plain values: {error}") from None
    return settings


def settings_over(stored: Mapping[str, Any], given: Mapping[str, Any]) -> CreditSettings:
    """Return the `given` settings, with a file's `stored` settings as defaults. Unknown keys are method options.

    Method-specific settings do not carry over to another method. Code that only the file names is never imported.
    """
    old = stored.get("method", "shadow")
    if given.get("method") is None and old not in BUILT_IN:
        raise ValueError(
            f"The stored credit comes from {old!r}, and code that a file names is never run. Name a `method`."
        )
    new = find_method(given.get("method") or old)
    # A function that was stored as part of the training script is later named by its module, so compare labels.
    dropped: set[str] = set()
    if label_of(new) != label_of(old):
        dropped = {"scale_rewards", "options", *_METHOD_DEFAULTS.get(old, ()), *_METHOD_DEFAULTS.get(new, ())}
    kept = {name: value for name, value in stored.items() if name in _SHARED and name not in dropped}
    shared = {name: value for name, value in given.items() if name in _SHARED and value is not None}
    options = {name: value for name, value in given.items() if name not in _SHARED}
    return make_settings(**kept | shared | {"method": new, "options": kept.get("options", {}) | options})


def call_method(episodes: Sequence[Episode], settings: CreditSettings, fitted: Floats) -> Credit:
    """Return one group's credit, as arrays of finite numbers. An error names the function and the group.

    Args:
        fitted: For `shadow_plus`, the fitted value of each step.
    """
    who = f"The credit method {settings.method}"
    steps = sum(len(episode.steps) for episode in episodes)
    where = f"group {episodes[0].group!r}"
    try:
        result = _function(settings, fitted)(episodes, settings, **_keywords(settings))
    except Exception as error:
        raise ValueError(f"{who} raised {type(error).__name__} on {where}: {error}") from error
    credit = result if isinstance(result, Credit) else Credit(np.zeros(steps), result, np.zeros(steps))

    def checked(term: str) -> np.ndarray:
        given = getattr(credit, term)
        what = f"`{term}`" if credit is result else "advantages"
        try:
            values = np.asarray(given, dtype=np.float64)
        except (TypeError, ValueError):
            values = np.empty(())
        if values.shape != (steps,):
            found = f"{len(values)} {what}" if values.ndim == 1 else f"the {what} {given!r:.60}"
            raise ValueError(
                f"{who} returned {found} for {where}, which has {steps} steps. Return a flat list with one number "
                "for each step, episode after episode."
            )
        bad = np.flatnonzero(~np.isfinite(values))
        if len(bad):
            episode, t = [(one.index, t) for one in episodes for t in range(len(one.steps))][bad[0]]
            raise ValueError(f"{who} returned {values[bad[0]]} for step {t} of episode {episode!r} in {where}.")
        return values

    if not (isinstance(credit.counts, Mapping) and all(isinstance(count, Real) for count in credit.counts.values())):
        raise ValueError(f"{who} returned the `counts` {credit.counts!r:.60} for {where}. Use a dict of numbers.")
    value, step_term, episode_term = map(checked, TERMS)
    return Credit(value, step_term, episode_term, credit.counts)


def _function(settings: CreditSettings, fitted: Floats) -> Callable:
    if isinstance(settings.method, NamedFunction):
        return settings.method.function
    return partial(shadow_plus, fitted) if settings.method == SHADOW_PLUS else METHODS[settings.method]


def _keywords(settings: CreditSettings) -> Mapping[str, Any]:
    """Return the options to pass as keywords. A user's function without such parameters reads `settings.options`."""
    signature = inspect.signature(_function(settings, np.empty(0)))
    options = settings.options
    own = list(signature.parameters)[2:]
    taken = [name for name in own if name in _SHARED]
    if taken:
        raise ValueError(
            f"The credit method {settings.method} has a parameter `{taken[0]}`, which is a setting of every method. "
            f"Read `settings.{taken[0]}`, or rename it."
        )
    keywords = options if own or settings.method in BUILT_IN else {}
    try:
        signature.bind((), settings, **keywords)
    except TypeError as error:
        guesses = [guess for name in options.keys() - own for guess in get_close_matches(name, [*own, *_SHARED], 1)]
        advice = f"Its options are: {', '.join(own) or 'none'}." if options else "It is given (episodes, settings)."
        raise ValueError(
            f"The credit method {settings.method} cannot be called: {error}. {advice}"
            + "".join(f" Did you mean `{guess}`?" for guess in guesses[:1])
        ) from None
    return keywords
