import json
import pickle

import pytest
from peft import LoraConfig

from tests.tiny import make_trainer, saved_rows, scrambling_parser, tiny_model, tiny_tokenizer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, load_rollouts

TASKS = corridor_tasks([1, 2, 3] * 3)


def terse_prompt(situation):
    return f"{situation.goal}: {situation.observation}"


def transcript(episodes):
    return [[(s.decision.prompt, s.decision.completion, s.action) for s in episode.steps] for episode in episodes]


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        (False, dict(history_length=3, max_prompt_length=170, eval_temperature=30, seed=7)),
        (True, dict(action_mode="generate", max_completion_length=9, eval_temperature=1)),
        (True, dict(eval_temperature=30, model_init_kwargs={"dtype": "bfloat16"})),
    ],
)
def test_a_checkpoint_acts_exactly_as_in_training(tmp_path, saved_model, lora, settings):
    options = {"model": saved_model, "peft_config": LoraConfig(task_type="CAUSAL_LM") if lora else None}
    trainer = make_trainer(tmp_path, options, learning_rate=0.05, save_strategy="steps", **settings)
    trainer.train()
    expected = trainer.evaluate_episodes(TASKS)[0]
    parser = scrambling_parser if "action_mode" in settings else None
    agent = Agent.from_pretrained(tmp_path / "checkpoint-4", action_parser=parser)
    assert transcript(agent.play(Corridor, TASKS)) == transcript(expected) and agent.model.dtype == trainer.model.dtype
    ours, theirs = (
        episodes[0].steps[0].decision.response.logps for episodes in (agent.play(Corridor, TASKS), expected)
    )
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_acting_step_by_step_is_the_same_as_playing(saved_model):
    agent = Agent.from_pretrained(saved_model, action_mode="choose", eval_temperature=0, max_episode_steps=4)
    (episode,) = agent.play(Corridor, [{"length": 9}])
    prompts, prompter = [], agent.mode.prompter
    agent.mode.prompter = type(
        "Spy",
        (),
        {"chat": prompter.chat, "labels": prompter.labels, "__call__": lambda _, s: prompts.append(s) or prompter(s)},
    )()
    for _ in range(2):
        agent.reset()
        state = (corridor := Corridor()).reset(9)
        for _ in episode.steps:
            state = corridor.step(agent.act(state))
    assert prompts == [step.situation for step in episode.steps] * 2


def test_an_own_prompt_builder_must_be_passed_again(tmp_path):
    make_trainer(tmp_path, {"prompt_builder": terse_prompt}).save_model()
    with pytest.raises(ValueError, match="its own `prompt_builder`, terse_prompt"):
        Agent.from_pretrained(tmp_path)
    (episode,) = Agent.from_pretrained(tmp_path, prompt_builder=terse_prompt).play(Corridor, [{"length": 2}])
    assert "walk 2 rooms: room 0" in episode.steps[0].decision.prompt


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "Upgrade"), ({"history_length": -1}, "history")]
)
def test_settings_that_cannot_be_used_are_named_with_their_file(tmp_path, change, message):
    make_trainer(tmp_path).save_model()
    path = tmp_path / "agent_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=f"agent_config.json.*{message}"):
        Agent.from_pretrained(tmp_path)


def test_rollouts_load_as_one_dataset_and_a_cut_file_is_named(tmp_path):
    make_trainer(tmp_path, max_rollouts=2).train()
    assert load_rollouts(tmp_path).to_dict() == saved_rows(tmp_path).to_dict()
    path = tmp_path / "rollouts/rollout-000001.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"rollout-000001\.parquet is not a whole"):
        load_rollouts(tmp_path)


def test_an_agent_can_be_sent_to_another_process():
    agent = Agent(tiny_model(), tiny_tokenizer(), action_mode="choose", max_episode_steps=2)
    assert pickle.loads(pickle.dumps(agent)).play(Corridor, corridor_tasks()) == agent.play(Corridor, corridor_tasks())


def test_a_brief_prompt_has_the_goal_the_observation_and_the_last_actions(tmp_path):
    make_trainer(tmp_path, prompt_style="brief").save_model()
    first, second, *_ = Agent.from_pretrained(tmp_path).play(Corridor, corridor_tasks([3]))[0].steps
    assert (
        f"user\nGoal: walk 3 rooms\nObservation: {second.observation}\nYour last actions: {first.action}<|end|>"
        in (second.decision.prompt)
    )
    assert "A corridor." not in second.decision.prompt
