"""A small synthetic shop in the format of WebShop's files, with titles short enough to train on with a CPU."""

import random
from typing import Any

_COLOURS = ("red", "blue", "green", "black", "white", "pink", "yellow", "brown")
_COLOURS_EACH = 4
# For each type of product: its department, and the attribute of each of its three products.
_STOCK = {
    "mug": ("kitchen", "ceramic", "insulated", "enamel"),
    "kettle": ("kitchen", "electric", "whistling", "copper"),
    "pan": ("kitchen", "nonstick", "iron", "deep"),
    "bowl": ("kitchen", "glass", "bamboo", "mixing"),
    "shirt": ("clothing", "linen", "flannel", "striped"),
    "jacket": ("clothing", "waterproof", "padded", "denim"),
    "scarf": ("clothing", "wool", "silk", "knitted"),
    "hat": ("clothing", "straw", "felt", "fleece"),
    "lamp": ("home", "dimmable", "solar", "tall"),
    "rug": ("home", "round", "woven", "washable"),
    "pillow": ("home", "firm", "feather", "cooling"),
    "clock": ("home", "silent", "digital", "antique"),
    "tent": ("outdoors", "light", "family", "winter"),
    "backpack": ("outdoors", "canvas", "hiking", "slim"),
    "bottle": ("outdoors", "steel", "plastic", "filter"),
    "chair": ("outdoors", "folding", "rocking", "wicker"),
    "pen": ("office", "gel", "fountain", "erasable"),
    "notebook": ("office", "lined", "dotted", "leather"),
    "mouse": ("office", "wireless", "vertical", "gaming"),
    "desk": ("office", "standing", "corner", "oak"),
}


def demo_records() -> tuple[list[dict[str, Any]], dict[str, Any], dict[str, list[str]]]:
    """Return the products, their annotations and the nouns of their titles. The result is deterministic."""
    rng = random.Random(0)
    records: list[dict[str, Any]] = []
    annotations = {}
    nouns = {}
    for kind, (department, *attributes) in _STOCK.items():
        for attribute in attributes:
            asin = f"D{len(records) + 1:02d}"
            colours = rng.sample(_COLOURS, _COLOURS_EACH)
            records.append(
                {
                    "asin": asin,
                    "name": f"{attribute} {kind}",
                    "full_description": f"Our {attribute} {kind}.",
                    "small_description": [attribute],
                    "pricing": f"${rng.randrange(5, 60)}.00",
                    "customization_options": {"color": [{"value": colour} for colour in colours]},
                    "query": kind,
                    "product_category": f"{department} \u203a {kind}",
                }
            )
            annotations[asin] = {
                "attributes": [attribute],
                "instruction": f"Find me {'an' if attribute[0] in 'aeiou' else 'a'} {attribute} {kind}",
                "instruction_attributes": [attribute],
            }
            nouns[asin] = [kind]
    return records, annotations, nouns
