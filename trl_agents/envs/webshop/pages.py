"""The shop's pages: what each shows, and where each of its clickables leads.

Unlike in the original, option values with square brackets can be clicked, and the page after a purchase has different
text.
"""

from dataclasses import dataclass, replace

from trl_agents.envs.webshop.catalogue import Product

PAGE_SIZE = 10
_DETAILS = ("Description", "Features", "Reviews")


@dataclass(frozen=True)
class Location:
    """The shopper's position in the shop. The default is the search page.

    Attributes:
        results: The hits of the last search.
        chosen: The (name, value) of the options picked so far. No page shows them.
        detail: The product's open sub-page, if any.
    """

    results: tuple[Product, ...] | None = None
    page: int = 1
    product: Product | None = None
    chosen: tuple[tuple[str, str], ...] = ()
    detail: str | None = None
    bought: bool = False


@dataclass(frozen=True)
class Page:
    """The texts below the instruction, and the clickables by their lower-case names, both in the original's order."""

    fields: list[str]
    links: dict[str, Location]


def page_at(here: Location) -> Page:
    if here.bought:
        return Page(["Thank you for your order."], {})
    if here.results is None:
        return Page(["Search"], {})
    if here.product is None:
        return _results_page(here, here.results)
    if here.detail is None:
        return _item_page(here, here.product)
    texts = {"Description": (here.product.description,), "Features": here.product.bullets, "Reviews": ()}
    links = {"back to search": Location(), "< prev": replace(here, detail=None)}
    return Page(["Back to Search", "< Prev", *texts[here.detail]], links)


def _results_page(here: Location, results: tuple[Product, ...]) -> Page:
    fields = ["Back to Search", f"Page {here.page} (Total results: {len(results)})"]
    links = {"back to search": Location()}
    if here.page > 1:
        fields.append("< Prev")
        links["< prev"] = replace(here, page=here.page - 1)
    fields.append("Next >")
    links["next >"] = replace(here, page=here.page + 1)
    for product in results[(here.page - 1) * PAGE_SIZE : here.page * PAGE_SIZE]:
        fields += [product.asin, product.title, product.price_tag]
        links[product.asin.lower()] = replace(here, product=product)
    return Page(fields, links)


def _item_page(here: Location, product: Product) -> Page:
    buttons = {
        "back to search": Location(),
        "< prev": replace(here, product=None, chosen=()),
        **{detail.lower(): replace(here, detail=detail) for detail in _DETAILS},
        "buy now": replace(here, bought=True),
    }
    fields = ["Back to Search", "< Prev"]
    links = dict(buttons)
    for name, values in product.options.items():
        fields += [name, *values]
        others = tuple(option for option in here.chosen if option[0] != name)
        # As in the original, a value that two groups share belongs to the later one.
        links |= {
            value: Location(here.results, here.page, product, (*others, (name, value)))
            for value in values
            if value and value not in buttons
        }
    return Page([*fields, product.title, f"Price: {product.price_tag}", "Rating: N.A.", *_DETAILS, "Buy Now"], links)
