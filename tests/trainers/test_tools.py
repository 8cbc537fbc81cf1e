"""Agents that call tools, with replies that are dictated."""

import json

import pytest
import torch

from tests.chats import dictating, shipped_tokenizer
from tests.tiny import make_trainer, tiny_model, tiny_tokenizer, weight_change
from tests.worlds import Abacus, abacus_tasks, abacus_with_threshold
from trl_agents import Agent, ImitationConfig, ImitationTrainer, episodes_from_rollouts, load_rollouts
from trl_agents.evaluation import Endpoint, evaluate
from trl_agents.models.sampling import draw_tokens

QWEN = shipped_tokenizer("qwen2_5")
SIX = '{"name": "add", "arguments": {"amount": 3, "times": 2}}'


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def tool_trainer(folder, options=None, tokenizer=QWEN, **settings):
    parts = dict(environment_factory=abacus_with_threshold, train_dataset=abacus_tasks([6]), eval_dataset=None)
    parts |= dict(processing_class=tokenizer, model=tiny_model(vocab_size=len(tokenizer)))
    common = dict(
        action_mode="tool", num_generations=12, tasks_per_rollout=1, updates_per_rollout=1, max_completion_length=300
    )
    return make_trainer(folder, parts | (options or {}), **common | dict(history="transcript") | settings)


def played(folder, first_reply, options=None, tokenizer=QWEN, **settings):
    """The episodes of a model that gives its first reply, and says "Done." when it has a result."""
    with dictating(tokenizer, lambda text, seed: "Done." if "<tool_response>" in text else first_reply(seed)):
        (trainer := tool_trainer(folder, options, tokenizer, **settings)).train()
    return trainer, episodes_from_rollouts(load_rollouts(folder))


@pytest.mark.parametrize("tokenizer", [QWEN, tiny_tokenizer()], ids=["own format", "tags"])
def test_one_call_written_in_two_ways_is_one_action(tmp_path, tokenizer):
    ways = [SIX, '{"arguments":{"times":2,"amount":3},"name":"add"}']
    _, episodes = played(tmp_path, lambda seed: tagged(ways[seed % 2]), None, tokenizer)
    assert len({episode.steps[0].decision.completion for episode in episodes}) == 2
    assert {tuple(step.action for step in episode.steps) for episode in episodes} == {(SIX, '{"answer": "Done."}')}
    assert all(episode.success and episode.final_answer == "Done." for episode in episodes)


def test_several_calls_in_a_reply_each_get_their_result(tmp_path):
    calls = [json.dumps({"name": name, "arguments": {"amount": 3}}) for name in ("add", "take", "add")]
    _, (episode, *_) = played(tmp_path, lambda _: tagged(*calls))
    results = ["3", "Error: there is no tool take.", "6"]
    assert (
        "\n".join(f"<tool_response>\n{one}\n</tool_response>" for one in results) in episode.steps[1].decision.prompt
    )
    assert episode.success and '"name": "add"' in episode.steps[0].decision.prompt


@pytest.mark.parametrize("reply", [tagged(SIX[:-1]), tagged(SIX)[:-12], "x" * 400, ""])
def test_a_broken_call_is_neither_a_call_nor_an_answer(tmp_path, reply):
    _, episodes = played(tmp_path, lambda _: reply, max_episode_steps=2)
    assert {(step.action, step.decision.well_formed) for one in episodes for step in one.steps} == {("", False)}


def test_plain_functions_and_a_judge_are_enough(tmp_path):
    def add(amount: int, times: int) -> int:
        return amount * times

    def is_right(episodes, target):
        return [one.steps[0].next_observation == str(wanted) for one, wanted in zip(episodes, target, strict=True)]

    options = {"environment_factory": None, "tools": [add], "reward_funcs": is_right}
    calls = [SIX, SIX.replace("3", "4")]
    trainer, episodes = played(tmp_path, lambda seed: tagged(calls[seed % 2]), options, success_reward=1.0)
    assert {(one.steps[0].action, one.total_reward, one.success) for one in episodes} == {
        (calls[0], 1, True),
        (calls[1], 0, False),
    }
    assert trainer.state.log_history[0]["grad_norm"] > 0
    with pytest.raises(ValueError, match="reward_funcs"):
        tool_trainer(tmp_path / "unpaid", options | {"reward_funcs": None})


def test_a_saved_agent_calls_tools_as_it_did(tmp_path):
    trainer, episodes = played(tmp_path / "run", lambda _: tagged(SIX))
    trainer.save_model()
    with dictating(QWEN, lambda text, _: "Done." if "<tool_response>" in text else tagged(SIX)):
        (again,) = Agent.from_pretrained(tmp_path / "run").play(Abacus, abacus_tasks([6]))
    assert [step.decision.prompt for step in again.steps] == [step.decision.prompt for step in episodes[0].steps]


def test_an_endpoint_gets_the_tools_and_the_results(tmp_path, stub):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"times": 2, "amount": 3}'}}
    stub.reply = lambda body: "Done." if body["messages"][-1]["role"] == "tool" else {"tool_calls": [call]}
    result = evaluate(
        Endpoint("served", stub.url), abacus_with_threshold, abacus_tasks([6]), tmp_path, action_mode="tool"
    )
    request = stub.seen[-1][1]
    assert result.success.value == 1 and request["tools"][0]["function"]["name"] == "add"
    assert [(one["role"], one["content"]) for one in request["messages"]][1:] == [("assistant", ""), ("tool", "6")]


def test_a_transcripts_earlier_turns_are_computed_once(tmp_path):
    def tokens_and_change(share):
        settings = dict(action_mode="generate", history="transcript", share_prefixes=share, optim="sgd")
        settings |= dict(learning_rate=0.05, updates_per_rollout=1, max_episode_steps=6, max_packed_tokens=9000)
        trainer, fed = make_trainer(tmp_path / str(share), **settings, per_device_train_batch_size=64), []
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
        return weight_change(trainer), sum(fed)

    (shared, few), (plain, many) = tokens_and_change(True), tokens_and_change(False)
    assert (shared - plain).norm() < 1e-3 * plain.norm() and few < many / 3
    for episode in episodes_from_rollouts(load_rollouts(tmp_path / "True")):
        prompts = [step.decision.prompt for step in episode.steps]
        assert all(map(str.startswith, prompts[1:], prompts))


def test_a_long_transcript_loses_its_oldest_turns_and_keeps_the_task(tmp_path):
    with dictating(QWEN, lambda *_: tagged(SIX)):
        tool_trainer(tmp_path, max_prompt_length=1200, max_episode_steps=8, num_generations=2).train()
    last = load_rollouts(tmp_path)[7]
    assert last["prompt_shortened"] and "Reach 6." in last["prompt"] and len(QWEN.encode(last["prompt"])) <= 1200
    assert "\n42\n" in last["prompt"] and "\n12\n" not in last["prompt"]


@pytest.mark.parametrize(("top_p", "top_k", "kept"), [(1.0, 2, {0, 1}), (0.8, 0, {0, 1, 2}), (0.5, 3, {0, 1})])
def test_top_p_and_top_k_keep_the_likeliest_tokens(top_p, top_k, kept):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(500, -1)
    drawn = draw_tokens(logits, torch.arange(500), torch.zeros(500, dtype=torch.long), 1.0, top_p, top_k)
    assert set(drawn[:, 0].long().tolist()) == kept


def test_top_k_holds_in_evaluation_and_not_in_training(tmp_path):
    def replies(name, **settings):
        trainer = make_trainer(tmp_path / name, action_mode="generate", **settings)
        episodes, _ = trainer.evaluate_episodes(trainer.eval_dataset)
        trainer.train()
        return [one.steps[0].decision.completion for one in episodes], list(
            load_rollouts(tmp_path / name)["completion"]
        )

    assert replies("top", eval_top_k=1, eval_temperature=5.0) == replies("greedy", eval_temperature=0)


def test_the_best_model_is_not_picked_by_a_success_that_nothing_reports(tmp_path):
    options = {"environment_factory": None, "tools": [abs], "reward_funcs": len, "eval_dataset": abacus_tasks([7])}
    with pytest.raises(ValueError, match="Set `success_reward`"):
        tool_trainer(
            tmp_path, options, eval_strategy="steps", save_strategy="best", metric_for_best_model="success_rate"
        )


@pytest.mark.parametrize("reply, mode", [(tagged(SIX), "tool"), ("Action: add 6", "generate")])
def test_logged_chats_are_imitated_as_chats(tmp_path, reply, mode):
    chat = [{"role": "user", "content": "Reach 6."}, {"role": "assistant", "content": reply}]
    trainer = ImitationTrainer(
        tiny_model(vocab_size=len(QWEN)),
        ImitationConfig(str(tmp_path), use_cpu=True),
        demonstrations=[{"messages": chat, "reward": 1.0}],
        processing_class=QWEN,
    )
    assert (trainer.args.action_mode, trainer.args.history) == (mode, "transcript")
