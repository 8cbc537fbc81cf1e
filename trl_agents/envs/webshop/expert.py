"""An expert that knows which product the goal was made from, and takes only listed actions."""

from collections.abc import Sequence

from trl_agents.envs.webshop.pages import PAGE_SIZE, Location, page_at
from trl_agents.envs.webshop.score import Goal, purchase_score
from trl_agents.envs.webshop.shop import Shop


def expert_action(shop: Shop, goal: Goal, here: Location, queries: Sequence[str]) -> str | None:
    """Return the next action towards buying the goal's product, or None if no suggested search finds it."""
    if here.product == goal.product:
        return "click[< prev]" if here.detail else f"click[{_best_click(shop, goal, here)}]"

    query, page = _best_search(shop, goal, queries)
    if here.results is not None and goal.product in here.results:
        turns = here.results.index(goal.product) // PAGE_SIZE + 1 - here.page
        # Starting over takes a click, a search and its own page turns.
        if query is None or abs(turns) <= page + 1:
            if here.product is not None or turns < 0:
                return "click[< prev]"
            return "click[next >]" if turns else f"click[{goal.product.asin.lower()}]"
    if query is None:
        return None
    return f"search[{query}]" if here.results is None else "click[back to search]"


def describe_session(goal: Goal, here: Location) -> str:
    """Describe the hidden state: the goal's product and the options picked so far."""
    chosen = ", ".join(f"{name}: {value}" for name, value in here.chosen) or "none"
    return (
        f"A product that meets the goal: {goal.product.asin}, {goal.product.title}. Options picked so far: {chosen}."
    )


def _best_search(shop: Shop, goal: Goal, queries: Sequence[str]) -> tuple[str | None, int]:
    """Return the first query that shows the product on the earliest page, and that page's number."""
    results = {query: shop.index.search(query) for query in queries}
    pages = {
        query: hits.index(goal.product) // PAGE_SIZE + 1 for query, hits in results.items() if goal.product in hits
    }
    return min(pages.items(), key=lambda item: item[1], default=(None, 0))


def _best_click(shop: Shop, goal: Goal, here: Location) -> str:
    """Return an option that raises the score, preferring the goal's own wording, or else "buy now"."""

    def score(location: Location) -> float:
        return purchase_score(goal, goal.product, [value for _, value in location.chosen], shop.nouns)

    now = score(here)
    wanted = {value for _, value in goal.options}
    better = [
        name for name, after in page_at(here).links.items() if after.chosen != here.chosen and score(after) > now
    ]
    return next((name for name in better if name in wanted), better[0] if better else "buy now")
