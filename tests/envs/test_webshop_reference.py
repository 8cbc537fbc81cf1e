"""Against the real 1,000-product shop, and outputs recorded from the original environment."""

import json
from dataclasses import replace

import pytest

from trl_agents.envs import WebShop
from trl_agents.envs.webshop.score import Goal, purchase_score

SPLITS = ("test", "validation", "train")


@pytest.fixture(scope="module")
def shop(reference_data):
    return WebShop(reference_data / "webshop")


@pytest.fixture(scope="module")
def traces(reference_data):
    return [json.loads(line) for line in (reference_data / "webshop/reference_traces.jsonl").read_text().splitlines()]


def test_the_reference_episodes_give_the_same_pages_clickables_and_scores(shop, traces, monkeypatch):
    assert len(traces) == 20
    products, read = shop._shop.products, shop._shop.products.at
    for trace in traces:
        goal, env = trace["goal"], shop()
        # The original draws its prices without a seed, so the recorded one is put in.
        clicked = [step["action"][6:-1].upper() for step in trace["steps"]]
        bought = [name for name in clicked if name in products][-1]
        product = replace(products[bought], price=trace["price"])
        monkeypatch.setattr(products, "at", lambda n, p=product: p if read(n).asin == p.asin else read(n))
        shop._shop.index.search.cache_clear()

        options = [{"name": name, "value": value} for name, value in goal["goal_options"].items()]
        first = env.reset(goal["instruction_text"], goal["asin"], goal["attributes"], options, goal["price_upper"])
        assert first.observation == trace["reset"]
        for step in trace["steps"]:
            now = env.step(step["action"])
            assert now.terminated == step["done"]
            if step["done"]:
                assert now.score == pytest.approx(step["reward"])
                assert now.reward == 10 * now.success == 10 * (step["reward"] == 1)
            elif "(Total results" in step["observation"]:
                # Ranks further down can differ from Lucene's; the page's header and buttons cannot.
                assert now.observation.partition("Next >")[0] == step["observation"].partition("Next >")[0]
                assert len(now.actions) == len(step["available"]["clickables"])
            else:
                assert now.observation == step["observation"]
                assert now.actions == tuple(f"click[{name}]" for name in step["available"]["clickables"])


def test_search_ranks_like_lucene(shop, reference_data):
    reference = json.loads((reference_data / "webshop/reference_search.json").read_text())
    pairs = [([p.asin for p in shop._shop.index.search(q)], [a for a, _ in hits]) for q, hits in reference.items()]
    assert sum(ours[0] == theirs[0] for ours, theirs in pairs) >= 0.97 * len(pairs)
    assert sum(ours[:10] == theirs[:10] for ours, theirs in pairs) >= 0.9 * len(pairs)


def test_there_are_6910_goals_in_the_originals_order(shop, traces):
    splits = [shop.tasks(name).to_list() for name in SPLITS]
    assert [len(split) for split in splits] == [500, 500, 5910]
    assert len({task["task_id"] for split in splits for task in split}) == 6910
    assert len({task["asin"] for split in splits for task in split}) == 415
    for trace in traces:
        task, goal = splits[0][trace["goal_index"]], trace["goal"]
        assert (task["asin"], task["attributes"]) == (goal["asin"], goal["attributes"])
        assert task["instruction"].split(", and price")[0] == goal["instruction_text"].split(", and price")[0]


def test_buying_exactly_the_target_has_the_originals_ceiling(shop):
    def perfect(task):
        product = shop._shop.products[task["asin"]]
        options = [(option["name"], option["value"]) for option in task["options"]]
        goal = Goal(product, task["attributes"], options, task["price_cap"])
        return purchase_score(goal, product, [value for _, value in options], shop._shop.nouns) == 1

    results = [perfect(task) for name in SPLITS for task in shop.tasks(name).to_list()]
    assert sum(results[:500]) == 480
    assert sum(results) / len(results) == pytest.approx(0.934, abs=5e-4)


def test_suggested_searches_bring_up_the_target_for_most_goals(shop):
    env, found = shop(), []
    for task in shop.tasks("validation").to_list():
        searches = env.reset(**task).actions
        found.append(any(f"click[{task['asin'].lower()}]" in env.step(search).actions for search in searches))
    assert sum(found) > 0.9 * len(found)


def test_human_goals_have_options_without_names(reference_data):
    shop = WebShop(reference_data / "webshop", goals="human")
    tasks = [task for name in SPLITS for task in shop.tasks(name)]
    assert len(tasks) >= 10
    assert {option["name"] for task in tasks for option in task["options"]} == {""}
