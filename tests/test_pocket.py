import json
import runpy
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest

from tests.conftest import needs
from tests.tiny import make_ricol_trainer, make_trainer, patchy_critic, saved_rows
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, ShadowConfig, Situation, collect_episodes, episodes_from_rollouts
from trl_agents.envs import ALFWorld, WebShop
from trl_agents.envs.alfworld.demo_games import DemoGames
from trl_agents.pocket import alfworld_prompt, pocket_model, webshop_prompt
from trl_agents.pocket.words import SummaryWords

PROJECT = Path(__file__).parents[1]


def shown(builder, suite, task, actions):
    """The prompt and the labels at each step."""
    environment, history, views = suite(), [], []
    first = now = environment.reset(**task)
    for action in [*actions, None]:
        situation = Situation(first.goal, now.observation, tuple(now.actions), history=tuple(history))
        views.append((builder(situation), dict(zip(now.actions, builder.label_actions(situation), strict=True))))
        if action:
            history.append((now.observation, action))
            now = environment.step(action)
    return views


def play(builder, factory, tasks):
    model, tokenizer = pocket_model(builder.words)
    settings = dict(action_mode="choose", history_length=99, max_episode_steps=15, eval_temperature=1.0)
    episodes = Agent(model, tokenizer, prompt_builder=builder, **settings).play(factory, tasks)
    return [
        (step.decision.prompt, step.decision.response.query, step.action) for one in episodes for step in one.steps
    ]


@pytest.mark.parametrize("pages", ["original", "compact"])
def test_the_shop_in_a_few_words(pages):
    shop = WebShop.demo(pages=pages)
    (episode,) = episodes_from_rollouts(collect_episodes("expert", shop, [task := shop.tasks("train")[0]]))
    search, item, option, buy = (step.action for step in episode.steps)
    views = shown(webshop_prompt, shop, task, [search, item, option, "click[features]", "click[< prev]"])
    assert views[1][1][item] == "item_first_best" and views[2][1][option] == "option_wanted"
    assert views[2][0] == "page: item options: all_offered picked: 0 price: cheap last: item"
    assert views[5][0] == "page: item options: all_offered picked: 1 price: cheap last: back"
    assert (views[5][1][option], views[5][1][buy]) == ("option_picked", "buy")
    # Leaving the item clears its options.
    again = shown(webshop_prompt, shop, task, [search, item, option, "click[< prev]", item])
    assert again[4][1][item] == "item_seen" and again[5][1][option] == "option_wanted"


def test_the_shops_prompts_do_not_change_with_what_the_task_hides():
    shop = WebShop.demo()
    tasks = shop.tasks("train").select(range(12)).to_list()
    hidden = dict(asin="D60", attributes=["oak"], options=[{"name": "color", "value": "teal"}], price_cap=1.0)
    plain = play(webshop_prompt, shop, tasks)
    assert any("page: item" in prompt for prompt, _, _ in plain)
    assert plain == play(webshop_prompt, shop.with_expert(), [task | hidden for task in tasks])


def test_the_houses_prompts_do_not_change_with_what_lies_where_the_agent_has_not_looked():
    needs("fast_downward")

    class Rearranged(DemoGames):
        def read(self, task_id):
            game = super().read(task_id)
            start, _, goal = game.problem.partition("(:goal")
            things = " ".join(
                f"(inReceptacle {kind}_bar_1 Fridge_bar_Fridge)" for kind in ("Apple", "Mug", "Plate", "Potato")
            )
            return replace(game, problem=f"{start.replace('(:init', f'(:init {things}')}(:goal{goal}")

    plain, other = ALFWorld.demo(), ALFWorld.demo().with_expert()
    other.games = Rearranged()
    task = plain.tasks("train")[20]
    walk = ["go to shelf 1", "go to countertop 1", "go to fridge 1", "open fridge 1", "go to shelf 1"]
    ours, theirs = (shown(alfworld_prompt, suite, task, walk) for suite in (plain, other))
    assert ours[:4] == theirs[:4]
    assert (ours[5][1]["go to fridge 1"], theirs[5][1]["go to fridge 1"]) == ("go_fridge_seen", "go_wanted")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["webshop", "alfworld"])
def test_on_the_real_benchmarks_every_word_is_known_and_wins_end_on_the_right_label(reference_data, name):
    if name == "alfworld":
        needs("fast_downward")
        suite, builder = ALFWorld(reference_data / name, expert="searching"), alfworld_prompt
        tasks, last_word = suite.tasks("valid_seen").select(range(0, 30, 5)), {"put_target", "use", "take_wanted"}
    else:
        suite, builder = WebShop(reference_data / name), webshop_prompt
        tasks, last_word = suite.tasks("validation").select(range(30)), {"buy"}
    words, endings = set(), set()
    for rate in (0.0, 0.7):
        for episode in episodes_from_rollouts(
            collect_episodes("expert", suite, tasks, random_action_rate=rate, environment_workers=0)
        ):
            for situation in episode.situations(99, "choose"):
                words |= {*builder(situation).split(), *(labels := builder.label_actions(situation))}
            if episode.success and not rate:
                endings.add(labels[situation.actions.index(episode.steps[-1].action)])
    assert words <= set(builder.words) and endings and endings <= last_word


class Labelled:
    def __call__(self, situation):
        return situation.observation

    def label_actions(self, situation):
        return ["on" if action == "go right" else "no" for action in situation.actions]


def test_actions_with_one_label_are_one_choice_which_takes_the_first(tmp_path):
    make_trainer(tmp_path, {"prompt_builder": Labelled()}, num_generations=16).train()
    rows = saved_rows(tmp_path)
    assert any("give up" in actions for actions in rows["actions"])
    assert set(zip(rows["completion"], rows["action"], strict=True)) == {("on", "go right"), ("no", "go")}


def test_labels_are_refused_where_they_cannot_work(tmp_path):
    with pytest.raises(ValueError, match='only `action_mode="choose"`'):
        make_trainer(tmp_path, {"prompt_builder": Labelled()}, action_mode="generate")
    with pytest.raises(ValueError, match="a critic's feedback names the actions"):
        make_ricol_trainer(tmp_path, patchy_critic, {"prompt_builder": Labelled()})
    short = Labelled()
    short.label_actions = lambda _: ["one"]
    with pytest.raises(ValueError, match="a text for each of the 2 actions"):
        make_trainer(tmp_path, {"prompt_builder": short}).train()


def run_recipe(monkeypatch, name, folder, *flags):
    monkeypatch.setattr(sys, "argv", ["recipe", "--preset", "pocket", "--output_dir", *map(str, [folder, *flags])])
    runpy.run_path(str(PROJECT / f"recipes/shadow_{name}.py"), run_name="__main__")
    return json.loads((folder / "results.json").read_text())


def test_the_alfworld_preset_reports_both_splits_and_each_type(tmp_path, monkeypatch):
    needs("fast_downward")
    monkeypatch.delenv("ALFWORLD_DATA")
    flags = "--demo_games --max_rollouts 1 --tasks_per_rollout 1 --max_episode_steps 3 --eval_tasks 6"
    results = run_recipe(monkeypatch, "alfworld", tmp_path, *flags.split(), "--environment_workers", 0)
    assert results["success_after_valid_unseen"] == 0 and results["warm_start"] is None
    assert [len(rates) for rates in results["success_after_by_type"].values()] == [6, 6]
    assert Agent.from_pretrained(tmp_path, prompt_builder=alfworld_prompt).model.num_parameters() < 200_000


@pytest.mark.slow
def test_the_webshop_preset_learns_the_real_shop(tmp_path, monkeypatch, reference_data):
    flags = "--data_dir", reference_data / "webshop", "--max_rollouts", 30, "--eval_tasks", 100
    results = run_recipe(monkeypatch, "webshop", tmp_path, *flags)
    assert results["success_before"] < 0.2 and results["success_after"] >= 0.6


def test_a_resumed_alfworld_run_keeps_its_models_size(tmp_path):
    pocket_size = runpy.run_path(str(PROJECT / "recipes/shadow_alfworld.py"))["pocket_size"]
    assert pocket_size(ShadowConfig(str(tmp_path))) == {"layers": 1, "heads": 8}
    model, tokenizer = pocket_model(["left", "right"])
    make_trainer(tmp_path, {"model": model, "processing_class": tokenizer}, save_strategy="steps").train()
    assert pocket_size(ShadowConfig(str(tmp_path), resume_from_checkpoint=True)) == {"layers": 2, "heads": 2}


def test_a_model_for_summaries_has_a_head_for_the_last_words_and_one_for_all():
    words = [f"w{number}" for number in range(50)]
    model, tokenizer = pocket_model(SummaryWords(words))
    model.set_attn_implementation("eager")
    ids = tokenizer(" ".join([*words, *words, "<reply>"]), return_tensors="pt").input_ids
    even, recent = model(ids, output_attentions=True).attentions[0][0, :, -1, -10:].sum(-1).tolist()
    assert even == pytest.approx(0.1, abs=0.02) and recent > 0.6


@pytest.mark.parametrize("heads", [2, 8])
def test_a_model_for_text_has_a_head_for_each_of_the_last_words_and_one_for_the_first(heads):
    words = [f"w{number}" for number in range(100)]
    model, tokenizer = pocket_model(words, heads=heads)
    model.set_attn_implementation("eager")
    prompts = [" ".join([*words[start:], *words[:start], "<reply>"]) for start in range(0, 100, 5)]
    ids = tokenizer(prompts, return_tensors="pt").input_ids
    shares = model(ids, output_attentions=True).attentions[0][:, :, -1, :-1].mean(0)
    # Even attention would give each word 0.01.
    assert shares[:, -7:].amax(0).min() > 0.03
    assert shares[0, :50].sum() > 0.3


def test_an_entry_with_spaces_is_one_token():
    _, tokenizer = pocket_model(["ship", "by", "airmail", "ship by air", ","])
    assert tokenizer.tokenize("ship by air, ship by airmail") == ["ship by air", ",", "ship", "by", "airmail"]
    assert len(tokenizer) == 8


@pytest.mark.slow
def test_the_defaults_learn_to_use_what_was_looked_up(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")
    learn = runpy.run_path(str(PROJECT / "benchmarks/look_first_learning.py"))["learn"]
    options = Namespace(model=None, minutes=None, information_bonus=None, bf16=False)
    assert learn("depot", 1, options, str(tmp_path))["test_success"] >= 0.9


def test_an_empty_end_of_turn_scores_an_actions_words_alone():
    model, tokenizer = pocket_model(["left", "right"])
    (episode,) = Agent(model, tokenizer, action_mode="choose", end_of_turn="").play(Corridor, corridor_tasks((1,)))
    replies = episode.steps[0].decision.response.query.replies
    assert list(map(len, replies)) == [len(action.split()) for action in episode.steps[0].actions]
    with pytest.raises(ValueError, match="a written reply has to end"):
        Agent(model, tokenizer, action_mode="generate", end_of_turn="")
