"""The credit methods that the page can show side by side: the built-in ones, and those whose credit is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from trl_agents.credit.assign import credit_episodes
from trl_agents.credit.lookup import METHODS, label_of, settings_over
from trl_agents.credit.protocol import CreditSettings
from trl_agents.credit.shadow import Floats
from trl_agents.episodes import Episode
from trl_agents.storage.format import CREDIT_COLUMNS
from trl_agents.storage.rows import Row

_PUBLISHED_SCALING = {"grpo": "group", "crbc": "group"}


@dataclass(frozen=True)
class Method:
    """A credit method on the page.

    Attributes:
        settings: What its credit is computed with. If None, its credit is read from the stored columns.
        column_prefix: What the names of those columns begin with.
        has_terms: Whether it has a value, a step term and an episode term, and not only an advantage.
    """

    name: str
    label: str
    settings: CreditSettings | None = None
    column_prefix: str = ""
    has_terms: bool = True

    def credit(self, episodes: Sequence[Episode], rows: Sequence[Row]) -> dict[str, Floats]:
        """Return the credit columns of a group, whose `episodes` already have their state keys."""
        if self.settings is None:
            return stored_credit(rows, self.column_prefix)
        return dict(credit_episodes(episodes, replace(self.settings, state_matching="exact")).columns)


def methods_to_show(settings: CreditSettings, stored_method: str | None, schema: pa.Schema) -> list[Method]:
    """Return the built-in methods, SHADOW first, and then any others whose advantages are stored.

    The method that `settings` names is computed with those, and the other built-in ones as they were published.
    """
    computed = {
        name: settings_over(settings.to_dict(), {"method": name, "scale_rewards": _PUBLISHED_SCALING.get(name)})
        for name in METHODS
    }
    computed[settings.method] = settings
    methods = [Method(name, label_of(name), settings=own) for name, own in computed.items()]

    prefixes = {stored_method: ""} if stored_method and stored_method not in computed else {}
    # When several objectives store an advantage, the later ones' columns are named `<objective>/advantage`.
    for column in schema:
        is_numeric = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
        if is_numeric and column.name.endswith("/advantage"):
            prefixes[column.name] = column.name.removesuffix("advantage")
    for name, prefix in prefixes.items():
        label = label_of(name.removesuffix("/advantage"))
        if any(method.label == label for method in methods):
            label += " (stored)"
        has_terms = all(prefix + column in schema.names for column in CREDIT_COLUMNS)
        methods.append(Method(name, label, column_prefix=prefix, has_terms=has_terms))
    return methods


def stored_credit(rows: Sequence[Row], prefix: str = "") -> dict[str, Floats]:
    """Return the stored credit columns, with 0 for a missing value."""
    return {name: np.array([_number_or_zero(row.get(prefix + name)) for row in rows]) for name in CREDIT_COLUMNS}


def _number_or_zero(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and np.isfinite(value) else 0.0
