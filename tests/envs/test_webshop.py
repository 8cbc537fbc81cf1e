import json
import logging
import pickle

import pytest

from trl_agents.envs import WebShop
from trl_agents.envs.webshop import files, nouns
from trl_agents.envs.webshop.queries import suggest_queries

SPLITS = ("test", "validation", "train")


def product(asin, name, query, pricing, **options):
    return {
        "asin": asin,
        "name": name,
        "full_description": "Made to last.",
        "small_description": "Dishwasher safe",
        "pricing": pricing,
        "customization_options": {k: v and [{"value": value} for value in v] for k, v in options.items()} or "",
        "query": query,
        "product_category": f"Home \u203a {query}",
    }


PRODUCTS = [
    product(
        "A1", "Café Mug", "mugs", "$12.00 - $18.00", Size=["Small", "Large"], Color=["Red", "Blue/Teal"], Fit=None
    ),
    product("A2", "Travel Mug", "mugs", "$1,200.50"),
    product("A3", "Desk Lamp", "lamps", ""),
    product("A1", "A repeat", "mugs", "$1"),
    product("nan", "No asin", "mugs", "$1"),
]
ANNOTATIONS = {
    "A1": {
        "attributes": ["hand made"],
        "instruction": "Find me hand made mugs",
        "instruction_attributes": ["hand made"],
    }
}
GOAL = {
    "instruction": "A large red mug",
    "asin": "A1",
    "attributes": ["hand made", "dishwasher safe"],
    "options": [{"name": "color", "value": "red"}, {"name": "size", "value": "large"}],
    "price_cap": 20,
}


def write_shop(folder, products=PRODUCTS, encoding="utf-8"):
    listed = {"A1": ["café", "mug"], "A2": ["travel", "mug"], "A3": ["desk", "lamp"]}
    for name, content in {files.PRODUCTS: products, files.ATTRIBUTES: ANNOTATIONS, files.TITLE_NOUNS: listed}.items():
        (folder / name).write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    return folder


def play(shop, *actions, task=GOAL):
    env = shop()
    now = env.reset(**task)
    for action in actions:
        now = env.step(action)
    return now


@pytest.fixture
def shop(tmp_path):
    return WebShop(write_shop(tmp_path))


def test_pages_show_the_benchmarks_fields(shop):
    header = "Instruction: [SEP] A large red mug [SEP] "
    assert play(shop).observation == f"WebShop [SEP] {header}Search"
    assert play(shop, "search[Travel mugs]").observation == header + (
        "Back to Search [SEP] Page 1 (Total results: 2) [SEP] Next > [SEP] A2 [SEP] Travel Mug [SEP] $1200.5 [SEP] "
        "A1 [SEP] Café Mug [SEP] $12.0 to $18.0"
    )
    item = play(shop, "search[mug]", "click[A1]")
    assert "size [SEP] small [SEP] large [SEP] color [SEP] red [SEP] blue | teal [SEP] Café Mug" in item.observation
    assert item.actions[-5:] == ("click[buy now]", "click[small]", "click[large]", "click[red]", "click[blue | teal]")


def test_compact_pages_leave_out_the_goal(tmp_path):
    page = play(WebShop(write_shop(tmp_path), pages="compact"), "search[lamp]")
    assert page.observation == "Back to Search\nPage 1 (Total results: 1)\nNext >\nA3\nDesk Lamp\n$100.0"


@pytest.mark.parametrize("action", ["click[red]", "click[a2]", "click[]", "buy now", "search[]", "CLICK[buy now]"])
def test_picking_an_option_or_an_invalid_action_leaves_the_page_as_it_is(shop, action):
    assert play(shop, "search[mug]", "click[a1]", action) == play(shop, "search[mug]", "click[a1]")


@pytest.mark.parametrize(
    ("clicks", "score"),
    [
        (["a1", "red", "large"], 1),
        (["a1", "red"], 4 / 5),
        (["a1", "red", "large", "small"], 4 / 5),
        (["a1", "red", "large", "features", "< prev"], 1),
        (["a1", "red", "large", "< prev", "a1"], 3 / 5),
        (["a2"], 1 / 5),
        (["a3"], 0),
    ],
)
def test_the_score_counts_attributes_options_and_price(tmp_path, shop, clicks, score):
    actions = ["search[mug lamp]", *(f"click[{name}]" for name in [*clicks, "buy now"])]
    end = play(shop, *actions)
    assert (end.terminated, end.score, end.success, end.reward) == (True, score, score == 1, 10 * (score == 1))
    assert play(WebShop(tmp_path, reward="score"), *actions).reward == score


def test_how_words_were_typed_changes_neither_search_nor_score(shop):
    task = GOAL | {"attributes": [" Dishwasher Safe "], "options": []}
    assert play(shop, "search[cafe\u0301]", "click[a1]", "click[buy now]", task=task).score == 1


def test_a_search_without_hits_shows_an_empty_page(shop):
    assert play(shop, "search[the zebra]").actions == ("click[back to search]", "click[next >]")


def test_there_is_a_goal_for_each_combination_of_options(shop):
    tasks = [task for name in SPLITS for task in shop.tasks(name)]
    assert sorted(task["instruction"].split(", and price")[0] for task in tasks) == [
        f"Find me hand made mugs with color: {color}, and size: {size}"
        for color in ("blue | teal", "red")
        for size in ("large", "small")
    ]
    assert {task["price_cap"] for task in tasks} <= {30, 40, 50}


def test_prices_follow_the_seed(tmp_path):
    prices = [WebShop(write_shop(tmp_path), seed=seed)._shop.products["A1"].price for seed in (0, 0, 1)]
    assert prices[0] == prices[1] != prices[2]
    assert all(12 <= price <= 18 for price in prices)


@pytest.mark.parametrize(("split_by", "column"), [("goal", "instruction"), ("product", "asin")])
def test_splits_are_disjoint(split_by, column):
    splits = [WebShop.demo(split_by=split_by).tasks(name).to_dict() for name in SPLITS]
    assert [len(split["task_id"]) for split in splits] == [48, 48, 144]
    assert all(split["task_id"] == sorted(split["task_id"]) for split in splits)
    members = [set(split[column]) for split in splits]
    assert len(set.union(*members)) == sum(map(len, members))


def test_every_demo_goal_can_be_met_with_listed_actions():
    shop = pickle.loads(pickle.dumps(WebShop.demo()))
    env = shop()
    for task in (task for name in SPLITS for task in shop.tasks(name)):
        now = env.step(env.reset(**task).actions[0])
        for name in (task["asin"].lower(), task["options"][0]["value"], "buy now"):
            assert f"click[{name}]" in now.actions
            now = env.step(f"click[{name}]")
        assert now.success


def test_sessions_share_the_catalogue_and_nothing_else(shop):
    first, second = shop(), shop()
    assert first._shop is second._shop
    start = second.reset(**GOAL)
    first.reset(**GOAL)
    first.step("search[mug]")
    assert second.step("click[a1]").observation == start.observation


@pytest.mark.parametrize(
    ("instruction", "queries"),
    [
        (
            "Find me soft rugs for home with color: red, and size: 2 x 3, and price lower than 40.00 dollars",
            ["soft rugs", "soft rugs for home", "soft rugs for home red 2 x 3"],
        ),
        ("I'm looking for a [big] lamp.", ["big lamp"]),
    ],
)
def test_queries_are_made_from_the_instruction(instruction, queries):
    assert suggest_queries(instruction) == queries


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, shop, encoding):
    assert WebShop(write_shop(tmp_path, encoding=encoding))._shop.products == shop._shop.products


def test_plain_words_stand_in_for_nouns_with_one_warning(tmp_path, caplog, monkeypatch):
    (write_shop(tmp_path) / files.TITLE_NOUNS).unlink()
    monkeypatch.setattr(nouns, "_SPACY_MODEL", "a_model_that_is_not_installed")
    nouns._warn_of_plain_words.cache_clear()
    with caplog.at_level(logging.WARNING):
        shop, _ = WebShop(tmp_path), WebShop(tmp_path)
    assert shop.noun_source == "words"
    assert caplog.text.count("plain words") == 1
    assert play(shop, "search[mug]", "click[a2]", "click[buy now]").score == 1 / 5


def test_bad_input_is_named(tmp_path, shop):
    with pytest.raises(ValueError, match="'B9', which is not in this shop"):
        play(shop, task=GOAL | {"asin": "B9"})
    with pytest.raises(FileNotFoundError, match="not a folder"):
        WebShop(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=files.HUMAN_INSTRUCTIONS):
        WebShop(tmp_path, goals="human")
    with pytest.raises(ValueError, match="product 2 has no field 'name'"):
        WebShop(write_shop(tmp_path, [PRODUCTS[0], {"asin": "A2"}]))
    with pytest.raises(ValueError, match=r"product 1 .* `name` is None"):
        WebShop(write_shop(tmp_path, [PRODUCTS[0] | {"name": None}]))
    with pytest.raises(ValueError, match=r"product 1 .* '\$12,50' needs a dot"):
        WebShop(write_shop(tmp_path, [PRODUCTS[0] | {"pricing": "$12,50"}]))
    (tmp_path / files.PRODUCTS).write_text('[{"asin": "A')
    with pytest.raises(ValueError, match=f"{files.PRODUCTS} is not valid JSON"):
        WebShop(tmp_path)
