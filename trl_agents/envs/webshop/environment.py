"""The environment that runs one WebShop session."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from trl_agents.envs.protocol import SUCCESS_REWARD
from trl_agents.envs.webshop.catalogue import as_keywords
from trl_agents.envs.webshop.expert import describe_session, expert_action
from trl_agents.envs.webshop.goals import NO_PRICE_CAP
from trl_agents.envs.webshop.pages import Location, page_at
from trl_agents.envs.webshop.queries import suggest_queries
from trl_agents.envs.webshop.score import Goal, purchase_score
from trl_agents.envs.webshop.shop import Shop
from trl_agents.episodes import TimeStep

_ACTION = re.compile(r"(search|click)\[(.+)\]", re.DOTALL)
_RULES = (
    "You are buying something in an online shop. Use search[words] to search and click[name] to click. Open a product"
    " that fits the goal, click the options that the goal asks for, then click[buy now]."
)


class WebShopEnvironment:
    def __init__(self, shop: Shop, reward: str, pages: str, with_expert: bool) -> None:
        self.wants_expert = with_expert
        self._shop = shop
        self._graded = reward == "score"
        self._compact = pages == "compact"

    def reset(
        self,
        instruction: str,
        asin: str,
        attributes: Sequence[str] | None = (),
        options: Sequence[Mapping[str, str]] | None = (),
        price_cap: float | None = None,
        **_: Any,
    ) -> TimeStep:
        """Start a session. `asin` is a product that meets the goal, and defines the type of product that is wanted."""
        if asin not in self._shop.products:
            raise ValueError(f"The task's `asin` is {asin!r}, which is not in this shop.")
        if not all(isinstance(option, Mapping) and "value" in option for option in options or ()):
            raise ValueError(f'The task\'s `options` is {options!r}. Use a list of {{"name": ..., "value": ...}}.')
        self._goal = Goal(
            self._shop.products[asin],
            as_keywords(attributes),
            [(option.get("name") or "", option["value"]) for option in options or ()],
            NO_PRICE_CAP if price_cap is None else float(price_cap),
        )
        self._instruction = instruction
        self._queries = suggest_queries(instruction)
        self._go(Location())
        return self._time_step(goal=instruction, rules=_RULES)

    def step(self, action: str) -> TimeStep:
        """Take an action. A search works on every page, and an invalid action leaves the page unchanged."""
        if self._here.bought:
            raise RuntimeError("The episode ended with a purchase. Call `reset` to start another.")
        match = _ACTION.match(action.strip())
        if match:
            argument = match[2].lower()
            if match[1] == "search":
                self._go(Location(results=self._shop.index.search(argument)))
            elif argument in self._page.links:
                self._go(self._page.links[argument])

        if not (self._here.bought and self._here.product):
            return self._time_step()
        chosen = [value for _, value in self._here.chosen]
        score = purchase_score(self._goal, self._here.product, chosen, self._shop.nouns)
        success = score == 1
        success_reward = SUCCESS_REWARD if success else 0.0
        reward = score if self._graded else success_reward
        return self._time_step(score, reward=reward, terminated=True, success=success)

    def _go(self, location: Location) -> None:
        self._here = location
        self._page = page_at(location)

    def _time_step(self, score: float = 0.0, **outcome: Any) -> TimeStep:
        on_search_page = self._here.results is None
        header = []
        if not self._compact:
            if on_search_page:
                header.append("WebShop")
            header += ["Instruction:", self._instruction]
        fields = filter(None, (field.strip() for field in [*header, *self._page.fields]))
        actions = [f"click[{name}]" for name in self._page.links]
        if on_search_page:
            actions = [f"search[{query}]" for query in self._queries]
        if self.wants_expert and not self._here.bought:
            outcome["privileged"] = describe_session(self._goal, self._here)
            outcome["expert_action"] = expert_action(self._shop, self._goal, self._here, self._queries)
        observation = ("\n" if self._compact else " [SEP] ").join(fields)
        outcome.setdefault("success", False)
        return TimeStep(observation, tuple(actions), score=score, free_form=True, **outcome)
