"""WebShop's score for a purchase, with the quirks that published figures include."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rapidfuzz import fuzz, utils

from trl_agents.envs.webshop.catalogue import Product

# In the benchmark's order, since the first match wins.
_COLOURS = [
    "alabaster",
    "apricot",
    "aqua",
    "ash",
    "asphalt",
    "azure",
    "banana",
    "beige",
    "black",
    "blue",
    "blush",
    "bordeaux",
    "bronze",
    "brown",
    "burgundy",
    "camel",
    "camo",
    "caramel",
    "champagne",
    "charcoal",
    "cheetah",
    "chestnut",
    "chocolate",
    "christmas",
    "coffee",
    "cognac",
    "copper",
    "coral",
    "cranberry",
    "cream",
    "crystal",
    "dark",
    "denim",
    "eggplant",
    "elephant",
    "espresso",
    "fuchsia",
    "gold",
    "granite",
    "grape",
    "graphite",
    "grass",
    "gray",
    "green",
    "grey",
    "heather",
    "indigo",
    "ivory",
    "ivy",
    "khaki",
    "lavender",
    "lemon",
    "leopard",
    "light",
    "lilac",
    "lime",
    "magenta",
    "maroon",
    "mauve",
    "merlot",
    "midnight",
    "mint",
    "mocha",
    "multicolor",
    "mushroom",
    "mustard",
    "natural",
    "navy",
    "nude",
    "olive",
    "orange",
    "peach",
    "pewter",
    "pink",
    "plum",
    "purple",
    "rainbow",
    "red",
    "rose",
    "royal",
    "rust",
    "sand",
    "sapphire",
    "seashell",
    "silver",
    "skull",
    "slate",
    "steel",
    "stone",
    "stonewash",
    "sunflower",
    "tan",
    "taupe",
    "teal",
    "tiger",
    "turquoise",
    "violet",
    "walnut",
    "wheat",
    "white",
    "wine",
    "yellow",
]
_FUZZY_THRESHOLD = 85
# The original's fuzzy matcher drops these characters, and keeps the rest of Unicode.
_LATIN_1_EXTRAS = dict.fromkeys(range(128, 256))


@dataclass(frozen=True)
class Goal:
    """The shopper's goal. An option is (name, value), and its name is "" in a human-written goal."""

    product: Product
    attributes: Sequence[str]
    options: Sequence[tuple[str, str]]
    price_cap: float


def purchase_score(
    goal: Goal, bought: Product, chosen: Iterable[str], nouns: Callable[[Product], Sequence[str]]
) -> float:
    """Return the share of the goal's attributes, options and price cap that is met, times a product-type factor."""
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    attributes = sum(
        _matches_any(wanted, bought.attributes) or any(wanted in text for text in texts) for wanted in goal.attributes
    )
    values = [_colour_in(value) for value in chosen]
    options = sum(_matches_any(_wanted_option(name, value), values) for name, value in goal.options)
    met = attributes + options + (bought.price <= goal.price_cap)
    return _type_factor(goal.product, bought, nouns) * met / (len(goal.attributes) + len(goal.options) + 1)


def _type_factor(wanted: Product, bought: Product, nouns: Callable[[Product], Sequence[str]]) -> float:
    wanted_nouns = nouns(wanted)
    shared = len(set(wanted_nouns) & set(nouns(bought))) / len(wanted_nouns) if wanted_nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    same_kind = wanted.query == bought.query or len(wanted.categories & bought.categories) >= 2
    return 1.0 if same_kind or shared > 0.2 else 0.5


def _wanted_option(name: str, value: str) -> str:
    if not name:
        return _colour_in(value)
    # The original passes the (name, value) tuple here. So it finds a colour only if one of the two is exactly
    # that colour, and otherwise matches the tuple as printed, which makes some goals impossible to meet.
    return next((colour for colour in _COLOURS if colour in (name, value)), str((name, value)))


def _colour_in(value: str) -> str:
    return next((colour for colour in _COLOURS if colour in value), value)


def _matches_any(wanted: str, candidates: Iterable[str]) -> bool:
    return any(round(fuzz.token_set_ratio(wanted, text, processor=_plain)) > _FUZZY_THRESHOLD for text in candidates)


def _plain(text: str) -> str:
    return utils.default_process(text.translate(_LATIN_1_EXTRAS))
