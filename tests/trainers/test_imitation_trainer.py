import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel

from tests.tiny import (
    CHAT_TEMPLATE,
    PLAIN_SGD,
    assert_same_change,
    make_imitation_trainer,
    make_trainer,
    saved_rows,
    tiny_model,
    tiny_tokenizer,
    weight_change,
    weights,
)
from tests.worlds import Corridor, GuidedCorridor, corridor_tasks
from trl_agents import (
    Agent,
    ImitationConfig,
    ImitationTrainer,
    ShadowConfig,
    ShadowTrainer,
    collect_episodes,
    episodes_from_rollouts,
)
from trl_agents import episodes_from_rollouts as episodes_of
from trl_agents.objectives import Rollout
from trl_agents.policy.prompts import default_prompt

LEARNING = dict(learning_rate=1e-2, lr_scheduler_type="constant", temperature=1.0, eval_temperature=0.0)


@pytest.fixture(scope="module")
def demonstrations():
    return collect_episodes(
        "expert", GuidedCorridor, corridor_tasks([1, 2, 3, 3]), random_action_rate=0.3, max_episode_steps=6
    )


def reply_logp(model, prompt, reply):
    tokenizer = tiny_tokenizer()
    ids = torch.tensor(tokenizer.encode(f"{prompt}{reply}<|end|>"))
    logps = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logps[len(tokenizer.encode(prompt)) - 1 :, 0]


@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("mode", ["choose", "generate"])
def test_an_update_equals_that_of_plain_cross_entropy(tmp_path, demonstrations, mode, batch_size):
    settings = dict(action_mode=mode, temperature=30.0 if mode == "choose" else 1.0, tasks_per_rollout=4)
    settings |= PLAIN_SGD | dict(updates_per_rollout=1, per_device_train_batch_size=batch_size)
    change = weight_change(make_imitation_trainer(tmp_path, demonstrations, **settings))

    model, logps = tiny_model(), []
    for episode in episodes_of(demonstrations):
        for situation, step in zip(episode.situations(1, mode), episode.steps, strict=True):
            chat = default_prompt(situation)
            prompt = tiny_tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            if mode == "generate":
                reply = f"<think>I choose {step.action}.</think><action>{step.action}</action>"
                logps.append(reply_logp(model, prompt, reply))
            else:
                sums = torch.stack([reply_logp(model, prompt, action).sum() for action in step.actions])
                logps.append((sums / 30).log_softmax(0)[step.actions.index(step.action)][None])
    (-torch.cat(logps).mean()).backward()
    assert_same_change(change, -0.05 * torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))


@pytest.mark.parametrize("logged", [True, False], ids=["demonstrations", "expert's labels"])
@pytest.mark.parametrize(("mode", "rollouts"), [("choose", 4), pytest.param("generate", 40, marks=pytest.mark.slow)])
def test_it_learns_to_walk_the_corridor(tmp_path, mode, rollouts, logged):
    shown = collect_episodes("expert", GuidedCorridor, corridor_tasks()) if logged else None
    writing = dict(max_completion_length=50, reply_template="<think></think><action>{action}</action>")
    settings = LEARNING | dict(action_mode=mode, max_rollouts=rollouts, max_episode_steps=2, history_length=0)
    trainer = make_imitation_trainer(tmp_path, shown, **settings | (writing if mode == "generate" else {}))
    assert trainer.evaluate()["eval_success_rate"] == 0
    trainer.train()
    after = trainer.evaluate()
    assert (after["eval_success_rate"], after["eval_malformed_rate"]) == (1, 0)


def test_the_expert_labels_the_states_that_the_policy_comes_to(tmp_path):
    make_imitation_trainer(tmp_path, None, num_generations=4).train()
    rows = saved_rows(tmp_path)
    assert set(rows["expert_action"]) == {"go right"} and len(set(rows["action"])) > 1


def samples_of(trainer, rows):
    rollout = Rollout(episodes_of(rows), 0, trainer.args, trainer.player.mode, Mock(model=trainer.model), None)
    return trainer.objectives[0].prepare(rollout).samples


def test_a_models_own_replies_are_kept_and_malformed_ones_are_not(tmp_path, demonstrations):
    own = "<think>The exit is there.</think> <action>go right</action>"
    rows = collect_episodes("expert", GuidedCorridor, corridor_tasks([2])).to_list()
    rows[0]["completion"], rows[1]["completion"] = own, "<action>go right</action>"
    trainer = make_imitation_trainer(tmp_path, rows, action_mode="generate")
    samples = samples_of(trainer, rows)
    replies = [trainer.player.mode.chat.decode_reply(sample.response.query.replies[0]) for sample in samples]
    assert replies == [own, "<think>I choose go right.</think><action>go right</action>"]


@pytest.mark.parametrize(
    ("opening", "reply"),
    [
        ("<think>", "I choose go right.</think><action>go right</action>"),
        ("<think></think>", "<action>go right</action>"),
    ],
)
def test_tags_that_the_chat_template_writes_are_not_taught_again(tmp_path, opening, reply):
    tokenizer = tiny_tokenizer(CHAT_TEMPLATE.replace("assistant\n{% endif", f"assistant\n{opening}{{% endif"))
    rows = collect_episodes("expert", GuidedCorridor, corridor_tasks([1]))
    trainer = make_imitation_trainer(tmp_path, rows, {"processing_class": tokenizer}, action_mode="generate")
    (sample,) = samples_of(trainer, rows)
    assert trainer.player.mode.chat.decode_reply(sample.response.query.replies[0]) == reply


def test_demonstrations_longer_than_the_step_limit_are_learnt_whole(tmp_path):
    rows = collect_episodes("expert", GuidedCorridor, corridor_tasks([9]))
    trainer = make_imitation_trainer(tmp_path, rows, tasks_per_rollout=1, samples_per_update=1, max_episode_steps=2)
    assert trainer.train().global_step == 9


def test_steps_that_cannot_be_imitated_are_counted_and_skipped(tmp_path, caplog):
    rows = collect_episodes("expert", GuidedCorridor, corridor_tasks([1, 2])).to_list()
    rows[0]["action"] = "fly"
    assert make_imitation_trainer(tmp_path, rows, tasks_per_rollout=1, max_rollouts=3).train().global_step == 6
    assert "1 of the demonstrations' 3 steps are skipped" in caplog.text
    with pytest.raises(ValueError, match="no action that is among their `actions`"):
        make_imitation_trainer(tmp_path / "none", rows[:1])


def test_what_cannot_work_is_refused_by_name(tmp_path, demonstrations):
    config, parts = ImitationConfig(str(tmp_path)), dict(processing_class=tiny_tokenizer())
    with pytest.raises(ValueError, match="Pass either `demonstrations`, or a `train_dataset`"):
        ImitationTrainer(tiny_model(), config, **parts)
    with pytest.raises(ValueError, match="`train_dataset` has tasks to play"):
        ImitationTrainer(tiny_model(), config, corridor_tasks(), **parts)
    with pytest.raises(ValueError, match="give it an `environment_factory`"):
        ImitationTrainer(tiny_model(), config, demonstrations=demonstrations, **parts).evaluate(corridor_tasks())
    with pytest.raises(ValueError, match="does not support `entropy_coef`"):
        replace(config, entropy_coef=0.1)
    with pytest.raises(ValueError, match="had an `expert_action`"):
        make_imitation_trainer(tmp_path / "a", None, {"environment_factory": Corridor}).train()
    with pytest.raises(ValueError, match="`reply_template` gives 'go"):
        make_imitation_trainer(
            tmp_path / "b", demonstrations, action_mode="generate", reply_template="{action}"
        ).train()


def test_a_resumed_run_ends_like_an_unbroken_one_and_refuses_other_demonstrations(tmp_path, demonstrations):
    settings = LEARNING | dict(max_rollouts=3, save_strategy="steps", save_steps=1)
    whole = make_imitation_trainer(tmp_path / "whole", demonstrations, **settings)
    whole.train()
    make_imitation_trainer(tmp_path / "parts", demonstrations, **settings, max_steps=5).train()
    other = collect_episodes("expert", GuidedCorridor, corridor_tasks([1, 1, 1, 1]))
    with pytest.raises(ValueError, match="another run's"):
        make_imitation_trainer(tmp_path / "parts", other, **settings).train(resume_from_checkpoint=True)
    resumed = make_imitation_trainer(tmp_path / "parts", demonstrations, **settings)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("saved", [True, False], ids=["folder", "object"])
@pytest.mark.parametrize("part", ["layers", "lora"])
def test_the_result_goes_straight_into_shadow_which_says_so(tmp_path, saved_model, demonstrations, part, saved):
    lora = LoraConfig(task_type="CAUSAL_LM") if part == "lora" else None
    options, layers = {"model": saved_model, "peft_config": lora}, None if lora else 1
    warm = make_imitation_trainer(tmp_path / "warm", demonstrations, options, **LEARNING, trainable_layers=layers)
    warm.train()
    warm.save_model()
    start = weights(warm.model).clone()

    config = ShadowConfig(str(tmp_path / "rl"), max_rollouts=1, max_episode_steps=3, disable_tqdm=True, use_cpu=True)
    model = tmp_path / "warm" if saved else warm.model
    trainer = ShadowTrainer(model, config, corridor_tasks(), environment_factory=Corridor)
    assert torch.equal(weights(trainer.model), start) and isinstance(trainer.model, PeftModel) == bool(lora)
    assert (trainer.args.action_mode, trainer.args.history_length) == ("choose", 1)
    assert lora or all(parameter.requires_grad for parameter in trainer.model.parameters())
    assert weight_change(trainer).norm() > 0
    trainer.save_model()
    said = "imitation of 4 demonstrations"
    assert json.loads((tmp_path / "rl/agent_config.json").read_text())["warm_start"] == said
    assert f"That followed a warm start: {said}." in (tmp_path / "rl/README.md").read_text()
    assert Agent.from_pretrained(tmp_path / "rl").settings.action_mode == "choose"


@pytest.mark.parametrize("saved", [True, False], ids=["folder", "object"])
def test_imitated_tasks_are_not_held_out_for_any_later_run(tmp_path, demonstrations, caplog, saved):
    imitated = Dataset.from_list([episodes_from_rollouts(demonstrations)[0].task])
    warm = make_imitation_trainer(tmp_path / "warm", demonstrations, {"eval_dataset": imitated}, tasks_per_rollout=4)
    assert "1 of 1 evaluation tasks are in the demonstrations" in caplog.text
    warm.train()
    warm.save_model()
    caplog.clear()
    parts = {"model": tmp_path / "warm" if saved else warm.model, "train_dataset": corridor_tasks([7])}
    make_trainer(tmp_path / "other", parts | {"eval_dataset": corridor_tasks([8])})
    assert "not held out" not in caplog.text
    make_trainer(tmp_path / "same", parts | {"eval_dataset": imitated})
    assert "not held out" in caplog.text


def test_a_runs_own_rollouts_are_demonstrations(tmp_path):
    make_trainer(tmp_path / "run").train()
    won = Dataset.from_list([row for row in saved_rows(tmp_path / "run") if row["success"]])
    assert weight_change(make_imitation_trainer(tmp_path / "again", won)).norm() > 0
