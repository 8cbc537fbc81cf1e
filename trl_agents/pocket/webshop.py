"""A prompt builder that summarizes a WebShop state in a few words, by comparing the pages shown with the goal."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from trl_agents.episodes import Situation
from trl_agents.pocket.words import SummaryWords

_BUTTONS = {
    "back to search": "new_search",
    "< prev": "back",
    "next >": "next_page",
    "description": "description",
    "features": "features",
    "reviews": "reviews",
    "buy now": "buy",
}
_QUERIES = ("exact", "medium", "broad")
_RANKS = ("first", "second", "third", "lower")
_MATCHES = ("best", "fair", "poor")
_PAGES = ("search", "results", "later_results", "item", "details")
_MAX_OPTIONS = 3
_CLICK = re.compile(r"click\[(.*)\]", re.DOTALL)
_PRICE = re.compile(r"(?:Price: )?\$([\d.]+)(?: to \$[\d.]+)?")


class WebShopPrompt:
    """A prompt builder for "choose", with one word for each action. It needs the whole episode as its history."""

    words = SummaryWords(
        (
            *(
                "page:",
                *_PAGES,
                "options:",
                "none",
                "all_offered",
                "some_offered",
                "none_offered",
                "picked:",
                "price:",
            ),
            *("cheap", "dear", "last:", "start", "option", *map(str, range(_MAX_OPTIONS + 1)), *_BUTTONS.values()),
            *(f"search_{kind}{again}" for kind in _QUERIES for again in ("", "_again")),
            *(f"item_{rank}_{match}" for rank, match in product(_RANKS, _MATCHES)),
            *("item_seen", "item_dear", "option_wanted", "option_picked", "option_other"),
        )
    )

    def __call__(self, situation: Situation) -> str:
        page = _read_page(situation.observation)
        goal = _read_goal(situation.goal)
        words = ["page:", page.kind]
        if page.kind == "item":
            offered = {name for name in map(_clicked, situation.actions) if goal.wants(name)}
            some = "some_offered" if offered else "none_offered"
            words += ["options:", "all_offered" if len(offered) >= len(goal.options) else some]
            words += ["picked:", str(min(len(offered & _picked(situation)), _MAX_OPTIONS))]
            words += ["price:", "cheap" if page.price <= goal.price_cap else "dear"]
        return " ".join([*words, "last:", _last_action(situation)])

    def label_actions(self, situation: Situation) -> list[str]:
        page = _read_page(situation.observation)
        goal = _read_goal(situation.goal)
        taken = {action for _, action in situation.history}
        if page.kind == "search":
            # The suggested searches are listed from the broadest to the most exact.
            kinds = (_QUERIES[min(place, 2)] for place in reversed(range(len(situation.actions))))
            return [
                f"search_{kind}_again" if action in taken else f"search_{kind}"
                for kind, action in zip(kinds, situation.actions, strict=True)
            ]
        items = _item_labels(page, goal)
        picked = _picked(situation)

        def label(action: str) -> str:
            name = _clicked(action)
            if name in _BUTTONS:
                return _BUTTONS[name]
            if name in items:
                return "item_seen" if action in taken else items[name]
            if not goal.wants(name):
                return "option_other"
            return "option_picked" if name in picked else "option_wanted"

        return list(map(label, situation.actions))


@dataclass(frozen=True)
class _Goal:
    text: str
    words: frozenset[str]
    options: frozenset[str]
    price_cap: float

    def wants(self, option: str) -> bool:
        if self.options or option in _BUTTONS:
            return option in self.options
        # A goal that a person wrote does not mark its options.
        return re.search(rf"(?<!\w){re.escape(option)}(?!\w)", self.text) is not None


@dataclass(frozen=True)
class _Page:
    """A parsed page. `items` are the search results, each as its id, title and lowest price."""

    kind: str
    items: tuple[tuple[str, str, float], ...] = ()
    price: float = 0.0


@lru_cache(maxsize=1024)
def _read_goal(goal: str) -> _Goal:
    text, _, cap = goal.lower().partition(", and price lower than ")
    options = [part.partition(": ")[2] for part in re.split(r", and (?=[^:,]+: )", text)]
    price = re.match(r"\d+(\.\d+)?", cap)
    return _Goal(text, _words(text), frozenset(filter(None, options)), float(price[0] if price else "inf"))


@lru_cache(maxsize=1024)
def _read_page(observation: str) -> _Page:
    fields = observation.split(" [SEP] " if " [SEP] " in observation else "\n")
    if "Back to Search" not in fields:
        return _Page("search")
    prices = [(place, float(found[1])) for place, found in enumerate(map(_PRICE.fullmatch, fields)) if found]
    if "Next >" in fields:
        items = tuple((fields[place - 2].lower(), fields[place - 1], price) for place, price in prices)
        return _Page("later_results" if "< Prev" in fields else "results", items)
    return _Page("item", price=prices[-1][1]) if fields[-1] == "Buy Now" and prices else _Page("details")


@lru_cache(maxsize=1024)
def _item_labels(page: _Page, goal: _Goal) -> dict[str, str]:
    """Label each result by its rank and by the goal's words in its title, relative to the page's best match."""
    shared = [len(goal.words & _words(title)) for _, title, _ in page.items]
    labels = {}
    for rank, ((name, _, price), count) in enumerate(zip(page.items, shared, strict=True)):
        if count == max(shared):
            match = "best"
        elif count >= max(shared) / 2:
            match = "fair"
        else:
            match = "poor"
        labels[name] = "item_dear" if price > goal.price_cap else f"item_{_RANKS[min(rank, 3)]}_{match}"
    return labels


def _picked(situation: Situation) -> set[str]:
    """Return what was clicked since the item was opened, which the page does not show."""
    picked = set()
    for observation, action in reversed(situation.history):
        if _read_page(observation).kind not in ("item", "details"):
            break
        picked.add(_clicked(action))
    return picked


def _last_action(situation: Situation) -> str:
    if not situation.history:
        return "start"
    observation, action = situation.history[-1]
    kind = {"search": "search", "item": "option"}.get(_read_page(observation).kind, "item")
    return _BUTTONS.get(_clicked(action), kind)


def _clicked(action: str) -> str:
    found = _CLICK.fullmatch(action)
    return found[1] if found else ""


def _words(text: str) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in re.findall(r"[a-z\d]{3,}", text.lower()))


webshop_prompt = WebShopPrompt()
