"""What a script for `GRPOTrainer` passes: its reward functions, reward models, datasets and options."""

import functools
import json
import re

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from tests.chats import dictating
from tests.tiny import (
    make_imitation_trainer,
    make_quick_trainer,
    make_trainer,
    tiny_model,
    tiny_tokenizer,
    weight_change,
)
from tests.trainers.test_tools import QWEN, tagged
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, ShadowConfig, ShadowTrainer, episodes_from_rollouts, load_rollouts
from trl_agents.envs import ToolAdapter
from trl_agents.evaluation import Endpoint, evaluate

ASK = {"role": "user", "content": "Water the fern."}
WATER = tagged('{"name": "water", "arguments": {"litres": 2}}')


class Garden:
    """It has no reward of its own."""

    def reset(self, start=0, **_):
        self.litres = start

    def water(self, litres: int) -> str:
        self.litres += litres
        return "wet"


def water(litres: int) -> str:
    return "wet"


def nothing(completions, **_):
    return [0.0] * len(completions)


def swapped(folder, rows=({"prompt": [ASK]},), settings=None, tokenizer=QWEN, **parts):
    """A trainer that is told nothing of how to act."""
    small = dict(tasks_per_rollout=1, num_generations=2, updates_per_rollout=1, max_rollouts=1, logging_steps=1)
    quiet = dict(use_cpu=True, save_strategy="no", disable_tqdm=True, temperature=1.0)
    config = ShadowConfig(str(folder), **small | quiet | (settings or {}))
    model = tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=tokenizer.eos_token_id)
    tasks = Dataset.from_list(list(rows)) if isinstance(rows, list | tuple) else rows
    return ShadowTrainer(model, config, tasks, processing_class=tokenizer, **parts)


def gardening(first=WATER):
    return dictating(QWEN, lambda prompt, _: "Done." if "</tool_response>" in prompt else first)


def trained(folder, first=WATER, *arguments, **parts):
    with gardening(first):
        swapped(folder, *arguments, **parts).train()
    return episodes_from_rollouts(load_rollouts(folder))


def test_a_function_gets_the_keywords_that_trl_passes(tmp_path):
    got = {}

    def judge(**keywords):
        got.update(keywords, litres=[garden.litres for garden in keywords["environments"]])
        keywords["log_metric"]("thirst", 0.25)
        keywords["log_extra"]("verdict", ["first", "second"])
        return [1.0, 0.0]

    with gardening():
        rows = [{"prompt": [ASK], "answer": "Done."}]
        trainer = swapped(tmp_path, rows, {"log_completions": True}, environment_factory=Garden, reward_funcs=judge)
        trainer.train()
    assert (got["prompts"], got["answer"], got["litres"]) == ([[ASK]] * 2, ["Done."] * 2, [2, 2])
    call, result, answer = got["completions"][0]
    assert call["tool_calls"][0]["function"] == {"name": "water", "arguments": {"litres": 2}}
    assert (result["role"], result["name"], result["content"]) == ("tool", "water", "wet")
    assert answer == {"role": "assistant", "content": "Done."}
    assert re.fullmatch(re.escape(WATER) + r".*wet.*Done\.<\|im_end\|>", QWEN.decode(got["completion_ids"][0]), re.S)
    assert got["trainer_state"] is trainer.state and trainer.state.log_history[0]["thirst"] == 0.25
    table = Dataset.from_parquet(str(next(tmp_path.glob("completions/*"))), cache_dir=str(tmp_path / "cache"))
    assert list(table["verdict"]) == ["first", "second"]


def test_each_way_to_write_the_parameters_pays_only_the_right_answer(tmp_path):
    def mentions(completions, answer, **_):
        return [float(wanted in str(reply)) for reply, wanted in zip(completions, answer, strict=True)]

    def column_first(answer, **keywords):
        return mentions(keywords["completions"], answer)

    def by_position(completions, /, answer):
        return mentions(completions, answer)

    def own_name(played, answer, **columns):
        assert list(columns) == ["prompt"]
        return mentions([episode.final_answer for episode in played], answer)

    def both(episodes, completions, answer):
        return mentions(completions, answer)

    def spoiler(completions, prompts):
        for chat in (*completions, *prompts):
            chat[-1]["content"] = "Oslo"
        return [None] * len(prompts)

    functions = [spoiler, mentions, column_first, by_position, own_name, both]
    functions += [functools.partial(mentions), lambda *given, **keywords: mentions(*given, **keywords)]
    rows = [{"prompt": [ASK], "answer": "Oslo"}, {"prompt": [ASK], "answer": "Lisbon"}]
    episodes = trained(tmp_path, "Lisbon.", rows, {"tasks_per_rollout": 2}, tools=[water], reward_funcs=functions)
    assert {(one.task["answer"], one.total_reward) for one in episodes} == {("Oslo", 0), ("Lisbon", 7)}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, solution, **_: [], r"needs `solution`, which is no column of the tasks \(prompt\)"),
        (lambda completion, **_: [], "Name it `completions`"),
        (tiny_model(), "Pass a model for sequence classification"),
        ("/no/reward/model", "names a reward model"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_training(tmp_path, function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        swapped(tmp_path, reward_funcs=function)


def test_an_environment_is_judged_before_it_plays_again(tmp_path):
    def poured(environments, **_):
        return [garden.litres for garden in environments]

    tasks = Dataset.from_list([{"prompt": [ASK], "start": start} for start in (10, 20, 30, 40, 50)])
    settings = {"per_device_eval_batch_size": 2}
    with gardening():
        trainer = swapped(tmp_path, settings=settings, environment_factory=Garden, reward_funcs=poured)
        episodes, _ = trainer.evaluate_episodes(tasks)
        trainer.save_model()
        again = evaluate(tmp_path, Garden, tasks, tmp_path / "eval", reward_funcs=poured, batch_size=2)
        assert Agent.from_pretrained(tmp_path).play(Garden, tasks)[0].final_answer == "Done."
    assert [episode.total_reward for episode in episodes] == [12, 22, 32, 42, 52]
    assert [result.reward for result in again.results] == [12, 22, 32, 42, 52]


def test_environments_in_workers_are_refused_only_when_read(tmp_path):
    def reads(completions, **keywords):
        return [0.0 for _ in keywords["environments"]]

    with pytest.raises(ValueError, match=r"reads `environments`.*`environment_workers=0`"):
        make_quick_trainer(tmp_path, {"reward_funcs": [nothing, reads]}, environment_workers=1).train()


@pytest.mark.parametrize("wrap", [lambda garden: garden, ToolAdapter], ids=["bare", "adapter"])
def test_a_reward_attribute_that_a_function_returns_is_paid_once(tmp_path, wrap):
    class Paying(Garden):
        reward = 3.0

    def from_the_attribute(environments, **_):
        return [garden.reward for garden in environments]

    episodes = trained(tmp_path, environment_factory=lambda: wrap(Paying()), reward_funcs=from_the_attribute)
    assert [episode.total_reward for episode in episodes] == [3.0, 3.0]


def test_a_tool_class_with_no_reward_at_all_is_refused(tmp_path):
    with pytest.raises(ValueError, match="pass `reward_funcs`"):
        trained(tmp_path, environment_factory=Garden)


def test_functions_join_the_methods_of_a_class_whose_calls_could_be_listed(tmp_path):
    class Lamp:
        """Its tool happens to be called `step`."""

        def reset(self, **_):
            pass

        def step(self, on: bool) -> str:
            return "lit"

    def rest() -> str:
        return "rested"

    call = tagged('{"name": "rest", "arguments": {}}')
    (episode, _) = trained(tmp_path, call, environment_factory=Lamp, tools=[rest], reward_funcs=nothing)
    assert [tool["function"]["name"] for tool in episode.tools] == ["rest", "step"]
    assert (episode.steps[0].next_observation, episode.final_answer) == ("rested", "Done.")


def test_an_environment_needs_neither_a_dataset_nor_tools(tmp_path):
    class Riddle:
        def reset(self, seed, **_):
            return f"Riddle {seed}."

        def get_reward(self):
            return 1.0

    episodes = trained(tmp_path, "A fern.", None, {"tasks_per_rollout": 2}, environment_factory=Riddle)
    assert {(len(one.steps), one.final_answer, one.total_reward) for one in episodes} == {(1, "A fern.", 1.0)}
    assert len({(one.group, one.goal) for one in episodes}) == len({one.goal for one in episodes}) == 2
    with pytest.raises(ValueError, match="Set `max_steps`"):
        swapped(tmp_path / "endless", None, {"max_rollouts": None}, environment_factory=Riddle)


@pytest.mark.parametrize(
    ("reply", "kept", "formatted"),
    [("<think>Dry.</think>Yes.", 23, 1.0), ("", 0, 0.0), (WATER[:28], 28, 0.0), ("x" * 99, 30, 0.0)],
    ids=["thought", "empty", "tag", "cut off"],
)
def test_prompts_alone_get_one_reply_whatever_it_is(tmp_path, reply, kept, formatted):
    def length(completions, **_):
        return [len(chat[0]["content"]) for chat in completions]

    chat = [{"role": "system", "content": "Be brief."}, ASK, {"role": "assistant", "content": "Which?"}, ASK]
    functions = [length, think_format_reward]
    (episode, _) = trained(tmp_path, reply, [{"prompt": chat}], {"max_completion_length": 30}, reward_funcs=functions)
    (step,) = episode.steps
    assert step.decision.prompt == QWEN.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert episode.rewards == {"length": kept, "think_format_reward": formatted} and step.decision.well_formed


@pytest.mark.parametrize("template", [QWEN.chat_template, None], ids=["template", "base model"])
def test_a_text_prompt_is_continued_as_it_stands(tmp_path, template):
    seen = []

    def judge(prompts, completions, **_):
        seen.extend(zip(prompts, completions, strict=True))
        return [1.0] * len(prompts)

    tokenizer = tiny_tokenizer(template)
    rows = [{"prompt": "<|start|>The sky is"}]
    with dictating(tokenizer, lambda *_: " blue."):
        trainer = swapped(tmp_path, rows, None, tokenizer, reward_funcs=judge)
        trainer.train()
        trainer.save_model()
        (episode,) = Agent.from_pretrained(tmp_path).play(None, rows)
        assert evaluate(tmp_path, None, rows, tmp_path / "eval", reward_funcs=judge).results[0].reward == 1
    assert seen == [("<|start|>The sky is", " blue.")] * 3
    assert list(episode.steps[0].decision.response.query.prompt) == tokenizer.encode(rows[0]["prompt"])


def test_a_reward_model_scores_each_prompt_with_its_completion(tmp_path):
    config = tiny_model(vocab_size=len(QWEN), num_labels=1).config
    classifier = AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path / "taste")
    QWEN.save_pretrained(tmp_path / "taste")
    parts = dict(reward_funcs=[str(tmp_path / "taste"), classifier], reward_processing_classes=[None, QWEN])
    with dictating(QWEN, lambda _, seed: "la " * (seed % 7)):
        swapped(tmp_path / "run", settings={"num_generations": 6}, **parts).train()
    episodes = episodes_from_rollouts(load_rollouts(tmp_path / "run"))
    assert len({episode.total_reward for episode in episodes}) > 1
    for episode in episodes:
        chat = [ASK, {"role": "assistant", "content": episode.steps[0].decision.completion}]
        with torch.no_grad():
            score = float(classifier(**QWEN.apply_chat_template(chat, return_tensors="pt")).logits)
        assert episode.rewards == pytest.approx({"taste": score, type(classifier).__name__: score}, abs=1e-5)


def test_a_language_model_is_not_taken_for_a_reward_model(tmp_path, saved_model):
    with pytest.raises(ValueError, match="rewards would be random"):
        swapped(tmp_path, reward_funcs=saved_model)


def test_a_stream_is_read_as_far_as_the_run_goes(tmp_path):
    stream = Dataset.from_list([{"prompt": f"Task {number}"} for number in range(99)]).to_iterable_dataset()
    trainer = swapped(tmp_path, stream, {"max_rollouts": 3}, eval_dataset=stream.take(2), reward_funcs=nothing)
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (3, 2)


def test_harmless_options_change_nothing_and_are_told_of(tmp_path, capsys):
    harmless = dict(gradient_accumulation_steps=4, generation_batch_size=7, dataloader_num_workers=2)
    harmless |= dict(use_liger_kernel=True, remove_unused_columns=True, vllm_mode="server")
    change = weight_change(make_quick_trainer(tmp_path / "with", pad_to_multiple_of=128, **harmless))
    assert "ignored: " in (told := capsys.readouterr().err) and all(name in told for name in harmless)
    assert torch.equal(change, weight_change(make_quick_trainer(tmp_path / "without"))) and change.any()
    assert ShadowConfig(str(tmp_path), **harmless).gradient_accumulation_steps == 4


def test_max_tool_calling_iterations_ends_the_episode(tmp_path):
    with dictating(QWEN, lambda *_: WATER):
        swapped(tmp_path, settings={"max_tool_calling_iterations": 2}, tools=[water], reward_funcs=nothing).train()
    assert [len(episode.steps) for episode in episodes_from_rollouts(load_rollouts(tmp_path))] == [3, 3]


@pytest.mark.parametrize(("settings", "steps"), [({}, 1), ({"retry_malformed": True, "max_episode_steps": 3}, 3)])
def test_a_reply_that_is_cut_off_ends_the_episode_and_is_paid(tmp_path, settings, steps):
    class Paying(Garden):
        def get_reward(self):
            return 2.0

    settings = settings | {"max_completion_length": 9}
    episodes = trained(
        tmp_path, WATER, [{"prompt": [ASK]}], settings, environment_factory=Paying, reward_funcs=nothing
    )
    assert {(len(one.steps), one.total_reward, one.steps[-1].truncated) for one in episodes} == {(steps, 2.0, True)}


def test_demonstrations_need_none_of_the_columns_that_evaluation_does(tmp_path):
    chat = [ASK, {"role": "assistant", "content": "Done."}]
    tasks = Dataset.from_list([{"prompt": [ASK], "bonus": 2.0}])
    parts = dict(environment_factory=[water], eval_dataset=tasks, reward_funcs=lambda completions, bonus: bonus)
    trainer = make_imitation_trainer(tmp_path, [{"messages": chat}], parts, action_mode="tool", max_episode_steps=1)
    with dictating(tiny_tokenizer(), lambda *_: "Done."):
        assert trainer.evaluate()["eval_reward"] == 2


def test_an_untrained_model_is_evaluated_with_trls_arguments_as_in_a_trainer(tmp_path, saved_model):
    def rest() -> str:
        return "rested"

    def results(completions, **_):
        return [[message["content"] for message in chat] == ["", "rested", "Done."] for chat in completions]

    call = tagged('{"name": "rest", "arguments": {}}')
    run = functools.partial(evaluate, saved_model, Garden, [{"prompt": [ASK]}], tmp_path, reward_funcs=results)
    with dictating(tiny_tokenizer(), lambda prompt, _: "Done." if "rested" in prompt else call):
        assert run(tools=[rest]).results[0].reward == 1
    with pytest.raises(FileExistsError, match="further_tools"):
        run()


def test_any_environment_gives_a_function_its_turns_as_messages(tmp_path):
    def turns(completions, environments, **_):
        assert all(isinstance(one, Corridor) for one in environments)
        return [sum(message["role"] == "assistant" for message in chat) for chat in completions]

    make_trainer(tmp_path, {"reward_funcs": turns, "train_dataset": corridor_tasks()}, layers=1).train()
    assert all(one.rewards["turns"] == len(one.steps) for one in episodes_from_rollouts(load_rollouts(tmp_path)))


def test_an_endpoint_is_judged_on_its_messages_but_not_on_token_ids(tmp_path, stub):
    def late(completions, trainer_state, **_):
        progress = trainer_state.global_step / trainer_state.max_steps
        return [progress * json.loads(chat[0]["content"]) for chat in completions]

    stub.reply = lambda body: "7"
    served = functools.partial(evaluate, Endpoint("served", stub.url), None, [{"prompt": [ASK]}])
    assert served(tmp_path / "a", reward_funcs=late).results[0].reward == 7
    assert stub.seen[-1][1]["messages"] == [ASK]
    with pytest.raises(ValueError, match="reads `completion_ids`"):
        served(tmp_path / "b", reward_funcs=get_soft_overlong_punishment(8, 4))
