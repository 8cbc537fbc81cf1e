"""Outside agents in the trainers, in `evaluate` and in `collect_episodes`."""

import gc
import json
import os
import runpy
import signal
import sys
import weakref
from functools import partial

import pytest
import torch
from datasets import Dataset

from tests.chats import dictating
from tests.conftest import needs
from tests.harness import frameworks
from tests.harness.playing import QWEN, asking, episode_of, harness_threads, said, tagged
from tests.tiny import PLAIN_SGD, assert_same_change, make_trainer, tiny_model, tiny_tokenizer, weight_change, weights
from tests.vllm_engine_stand_in import colocated
from tests.vllm_stand_in import tiny_llm
from tests.worlds import abacus_tasks, abacus_with_threshold
from trl_agents import (
    Agent,
    ImitationTrainer,
    PPOTrainer,
    RICOLTrainer,
    ShadowTrainer,
    collect_episodes,
    episodes_from_rollouts,
    load_rollouts,
)
from trl_agents.credit.chains import chains_of
from trl_agents.envs import Harness
from trl_agents.evaluation import Endpoint, evaluate
from trl_agents.models.runner import ModelRunner

TASKS = Dataset.from_list([{"question": "How many nails?"}, {"question": "Nails left?"}])


def chatter(base_url, api_key, question):
    ask = asking(base_url, api_key)
    first = ask(question, max_tokens=3)
    second = ask(question, said(first), "And then?")
    return sum(second.encode()) % 2 == 0


def unpaid(base_url, api_key):
    asking(base_url, api_key)("Go.")


def harness_trainer(folder, agent=chatter, options=None, trainer_class=ShadowTrainer, **settings):
    parts = dict(environment_factory=Harness(agent), train_dataset=TASKS, eval_dataset=None) | (options or {})
    common = dict(action_mode="tool", max_completion_length=5, history_length=None, updates_per_rollout=1)
    return make_trainer(folder, parts, trainer_class, **{"layers": 1} | common | settings)


def counting_model(prompt, seed):
    """Hands off, counts, and then answers rightly half of the time."""
    answer = f"{40 + seed % 2} of them"
    has_counted = "<tool_response>" in prompt.rpartition('"name": "transfer_to_clerk"')[2].partition('{"item"')[2]
    if prompt.endswith('"name": "'):
        call = tagged("final_answer", answer=answer) if "Observation:" in prompt else tagged("stock", item="nails")
        return call.partition('"name": "')[2]
    if "Pass it on." in prompt:
        return tagged("transfer_to_clerk")
    if "Found:" in prompt:
        return answer if "Found: 40" in prompt else "No idea"
    return answer if has_counted else tagged("stock", item="screws" if "the screws" in prompt else "nails")


QUESTION = TASKS[0]["question"]
HANDED_OFF = [[QUESTION, 'Count.\nTools: stock\n{"assistant": "Clerk"}', "40"]]
FRAMEWORKS = {
    "openai-agents": ("agents", frameworks.with_a_handoff, HANDED_OFF),
    "openai-agents, streaming": ("agents", partial(frameworks.with_a_handoff, stream=True), HANDED_OFF),
    "LangGraph": (
        "langgraph",
        frameworks.with_parallel_branches,
        [["Count the nails.", "40"], ["Count the screws.", "7"]],
    ),
    "smolagents": ("smolagents", frameworks.with_smolagents, [[f"New task:\n{QUESTION}", "Observation:\n40"]]),
    "pydantic-ai": ("pydantic_ai", frameworks.with_pydantic_ai, [[QUESTION, "40"]]),
    "a command": ("agents", [sys.executable, frameworks.__file__], HANDED_OFF),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_an_unchanged_agent_of_each_framework_trains_with_credit_for_each_call(tmp_path, name):
    module, agent, first_chains = FRAMEWORKS[name]
    needs(module)
    options = dict(processing_class=QWEN, model=tiny_model(vocab_size=len(QWEN)), train_dataset=TASKS.select([0]))
    with dictating(QWEN, counting_model):
        trainer = harness_trainer(
            tmp_path, agent, options, tasks_per_rollout=1, max_completion_length=200, max_episode_steps=6
        )
        change = weight_change(trainer)
    rows = load_rollouts(tmp_path)
    episodes = episodes_from_rollouts(rows)
    assert len(episodes) == 4 and {episode.ending for episode in episodes} == {"success", "failure"}
    for episode in episodes:
        chains = [[step.observation for step in chain.episode.steps] for chain in chains_of(episode)]
        assert chains[: len(first_chains)] == first_chains
    assert change.norm() > 0 and any(rows["step_advantage"]) and all(rows["well_formed"])
    assert trainer.state.log_history[0]["credit/stochastic_transitions"] == 0


def test_the_update_is_the_policy_gradient_of_exactly_the_sampled_tokens(tmp_path):
    seen = []

    def note(episodes):
        seen.extend(episodes)
        return [0.0] * len(episodes)

    trainer = harness_trainer(tmp_path, options={"reward_funcs": note}, temperature=1.0, entropy_coef=0.0, **PLAIN_SGD)
    change = weight_change(trainer)

    model = tiny_model(num_hidden_layers=1)
    responses = [step.decision.response for episode in seen for step in episode.steps]
    gain = 0
    for response, advantage in zip(responses, load_rollouts(tmp_path)["advantage"], strict=True):
        prompt, (reply,) = response.query.prompt, response.query.replies
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        logps = logits.log_softmax(-1)[range(len(reply)), reply]
        torch.testing.assert_close(logps.detach(), torch.tensor(response.logps), atol=1e-4, rtol=0)
        gain += advantage * logps.sum()
    (gain / sum(len(response.logps) for response in responses)).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert_same_change(change, PLAIN_SGD["learning_rate"] * gradient)
    assert max(len(episode.steps[0].decision.response.logps) for episode in seen) == 3


@pytest.mark.parametrize("factory", [Harness(chatter), abacus_with_threshold], ids=["harness", "tool class"])
def test_a_rollouts_sampler_and_cache_are_freed_without_the_garbage_collector(tmp_path, monkeypatch, factory):
    made = []
    make = ModelRunner.sampler

    def noting(runner, model, limits, batch_size, cache):
        sampler = make(runner, model, limits, batch_size, cache)
        made.extend([weakref.ref(sampler), weakref.ref(cache)])
        return sampler

    monkeypatch.setattr(ModelRunner, "sampler", noting)
    tasks = TASKS if isinstance(factory, Harness) else abacus_tasks([6])
    trainer = harness_trainer(tmp_path, options={"environment_factory": factory, "train_dataset": tasks})
    gc.disable()
    try:
        trainer.evaluate_episodes(tasks)
        assert made and [reference() for reference in made] == [None] * len(made)
    finally:
        gc.enable()


def test_vllms_engine_answers_the_calls_as_our_own_sampler_does(tmp_path):
    settings = PLAIN_SGD | dict(tasks_per_rollout=1, entropy_coef=0.1)
    expected = weight_change(harness_trainer(tmp_path / "own", layers=2, **settings))
    with colocated(tiny_llm()):
        trainer = harness_trainer(tmp_path / "vllm", layers=2, use_vllm=True, **settings)
        assert_same_change(weight_change(trainer), expected)


def test_defaults_are_chosen_without_running_the_agent(tmp_path):
    questions = []

    def agent(base_url, api_key, question):
        questions.append(question)
        return chatter(base_url, api_key, question)

    trainer = harness_trainer(tmp_path, agent, action_mode=None, temperature=None)
    assert (questions, trainer.args.action_mode) == ([], "tool")
    trainer.train()
    assert len(questions) == 8 and "entropy_target" in trainer.args.chosen and not harness_threads()


@pytest.mark.parametrize(
    ("trainer_class", "options", "settings"),
    [
        (RICOLTrainer, {"critic": lambda requests: [f"Hint {one.seed}" for one in requests]}, {}),
        (PPOTrainer, {}, {"value_warmup_rollouts": 0}),
    ],
)
def test_the_other_trainers_take_a_harness(tmp_path, trainer_class, options, settings):
    assert weight_change(harness_trainer(tmp_path, chatter, options, trainer_class, **settings)).norm() > 0


def test_a_teachers_calls_are_collected_and_imitated(tmp_path, stub):
    stub.reply = lambda request: "bb" if len(request["messages"]) > 1 else "aa"
    rows = collect_episodes(Endpoint("teacher", stub.url), Harness(chatter), TASKS)
    assert list(rows["completion"]) == ["aa", "bb"] * 2 and all(rows["success"])
    assert {request["max_tokens"] for _, request, _ in stub.seen} == {3, 512}
    options = {"demonstrations": rows, "train_dataset": None}
    assert weight_change(harness_trainer(tmp_path, chatter, options, ImitationTrainer, num_generations=1)).norm() > 0


def test_an_endpoints_refusal_reaches_the_agent(stub):
    def agent(base_url, api_key, question):
        stub.script.append(400)
        with pytest.raises(Exception, match="Error code: 400"):
            asking(base_url, api_key)(question)
        return bool(asking(base_url, api_key)("Shorter."))

    rows = collect_episodes(Endpoint("teacher", stub.url), Harness(agent), TASKS.select([0]))
    assert (list(rows["observation"]), list(rows["success"])) == (["Shorter."], [True])


def test_a_saved_model_is_evaluated_as_in_its_trainer_and_not_continued_with_another_agent(tmp_path):
    trainer = harness_trainer(tmp_path / "run")
    episodes, metrics = trainer.evaluate_episodes(TASKS)
    trainer.save_model(tmp_path / "model")
    evaluation = evaluate(tmp_path / "model", Harness(chatter), TASKS, tmp_path / "evaluation")
    assert [result.success for result in evaluation.results] == [episode.success for episode in episodes]
    assert evaluation.setup["environment"] == "Harness(chatter)" and metrics["eval_episode_length"] == 2
    with pytest.raises(FileExistsError, match="another evaluation"):
        other = Harness(partial(chatter, question="Another?"))
        evaluate(tmp_path / "model", other, TASKS, tmp_path / "evaluation")


def test_a_model_that_chose_actions_can_answer_calls():
    agent = Agent(tiny_model(), tiny_tokenizer(), action_mode="choose", max_completion_length=2)
    assert [len(episode.steps) for episode in agent.play(Harness(chatter), TASKS)] == [2, 2]


def test_a_harness_and_a_tool_class_share_a_run(tmp_path):
    def has_environment(completions, environments, **_):
        return [float(one is not None) for one in environments]

    rows = [{**abacus_tasks([6])[0], "question": None, "environment": "abacus"}, {**TASKS[0], "environment": "agent"}]
    factories = {"abacus": abacus_with_threshold, "agent": Harness(chatter)}
    options = dict(environment_factory=factories, train_dataset=Dataset.from_list(rows), reward_funcs=has_environment)
    trainer = harness_trainer(tmp_path, options=options, max_episode_steps=2)
    episodes, _ = trainer.evaluate_episodes(Dataset.from_list([*rows, rows[0]]))
    assert [episode.rewards["has_environment"] for episode in episodes] == [1, 0, 1]


def test_ctrl_c_during_a_rollout_leaves_a_checkpoint_that_resumes_to_the_same_weights(tmp_path, usual_handlers):
    runs = []

    def interrupting(base_url, api_key, question):
        runs.append(api_key)
        if len(runs) == 12:
            os.kill(os.getpid(), signal.SIGINT)
        return chatter(base_url, api_key, question)

    whole = harness_trainer(tmp_path / "whole", max_rollouts=2, **PLAIN_SGD)
    whole.train()
    with pytest.raises(KeyboardInterrupt):
        harness_trainer(tmp_path / "cut", interrupting, max_rollouts=2, **PLAIN_SGD).train()
    assert not harness_threads()
    resumed = harness_trainer(tmp_path / "cut", interrupting, max_rollouts=2, **PLAIN_SGD)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed.model), weights(whole.model))
    stored = [path.read_bytes() for path in (tmp_path / "cut").rglob("*") if path.is_file()]
    stored.append(json.dumps(load_rollouts(tmp_path / "cut").to_list()).encode())
    assert not any(key.encode() in content for key in runs for content in stored)


@pytest.mark.parametrize(
    ("options", "settings", "problem"),
    [
        ({"prompt_builder": str}, {}, "`prompt_builder` is set"),
        ({"tools": [frameworks.stock]}, {}, "`tools` is set"),
        ({}, {"action_mode": "choose"}, "`action_mode` is set"),
        ({"environment_factory": Harness(unpaid)}, {}, "no reward"),
    ],
)
def test_what_would_do_nothing_is_refused(tmp_path, options, settings, problem):
    with pytest.raises(ValueError, match=problem):
        harness_trainer(tmp_path, options=options, **settings).train()


@pytest.mark.slow
def test_the_recipes_warm_start_has_the_prompts_that_its_agent_sends():
    needs("agents")
    recipe = runpy.run_path("recipes/shadow_agent.py")
    tasks = recipe["requests"]("train").select([0])
    (shown,) = episodes_from_rollouts(recipe["novice_chats"](tasks, seed=0))
    reply = tagged("handle", order=tasks[0]["order"], action="track")
    (step,) = episode_of(recipe["serve_customer"], lambda *_: reply, tasks).steps
    assert step.decision.chat == shown.steps[0].decision.chat and step.reward == 1
    assert json.dumps(step.tools) == json.dumps(shown.tools)
