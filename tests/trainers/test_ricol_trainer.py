from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback
from trl import GRPOTrainer

from tests.tiny import (
    PLAIN_SGD,
    SHORT,
    assert_same_change,
    make_ricol_trainer,
    patchy_critic,
    saved_rows,
    tiny_model,
    tiny_tokenizer,
    weight_change,
    weights,
)
from tests.worlds import Corridor, GuidedCorridor
from trl_agents import RICOLConfig, RICOLTrainer
from trl_agents.envs import BabyAI, WebShop
from trl_agents.reflection import LocalCritic, ScriptedCritic
from trl_agents.reflection.verdicts import naming

TOKENIZER = tiny_tokenizer()


def action_logps(model, prompt, actions, temperature):
    start, sums = len(TOKENIZER.encode(prompt)), []
    for action in actions:
        ids = torch.tensor(TOKENIZER.encode(f"{prompt}{action}<|end|>"))
        logps = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        sums.append(logps[start - 1 :].sum())
    return (torch.stack(sums) / temperature).log_softmax(0)


@pytest.mark.parametrize(("target", "alpha", "rate"), [("product", 3, 0.2), ("ratio", 1.4, 1.0)])
def test_targets_losses_and_updates_equal_those_from_plain_forward_passes(tmp_path, target, alpha, rate):
    settings = PLAIN_SGD | dict(target=target, updates_per_rollout=1, num_iterations=2, temperature=30.0)
    # With smaller weights, feedback moves the policy so little that the gradient of "ratio" is mostly rounding.
    make_model = partial(tiny_model, initializer_range=0.3)
    trainer = make_ricol_trainer(
        tmp_path, patchy_critic, {"model": make_model()}, **settings | {"learning_rate": rate}
    )
    change, rows = weight_change(trainer), saved_rows(tmp_path).to_list()
    used = [row for row in rows if row["feedback"]]
    assert 4 < len(used) < len(rows) and {"go", "go right"} <= set(rows[0]["actions"])
    assert trainer.state.log_history[0]["feedback/skipped_rate"] == pytest.approx(1 - len(used) / len(rows))

    model, targets, ending = make_model(), [], "<|end|>\n<|start|>assistant\n"
    with torch.no_grad():
        for row in used:
            informed_prompt = f"{row['prompt'].removesuffix(ending)}\nFeedback: {row['feedback']}{ending}"
            old, informed = (
                action_logps(model, p, row["actions"], 30).exp() for p in (row["prompt"], informed_prompt)
            )
            unnormalised = old * (informed if target == "product" else informed / old) ** (1 / alpha)
            targets.append(unnormalised / unnormalised.sum())
            for column, expected in {"action_probs": old, "feedback_probs": informed, "target": targets[-1]}.items():
                assert row[column] == pytest.approx(expected.tolist(), abs=1e-5)

    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for line in trainer.state.log_history[:2]:
        logps = [action_logps(model, row["prompt"], row["actions"], 30) for row in used]
        loss = sum((t * (t.log() - logp)).sum() for t, logp in zip(targets, logps, strict=True)) / len(used)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-2, abs=1e-7)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_same_change(change, weights(model) - weights(make_model()))


def test_no_trained_prompt_holds_feedback_or_hidden_state(tmp_path):
    babyai, tokenizer, fed = BabyAI("GoToObj", captions="terse"), tiny_tokenizer(), {True: "", False: ""}
    options = {"environment_factory": babyai, "train_dataset": babyai.tasks("train")}
    hidden = []

    def critic(requests):
        hidden.extend(request.privileged for request in requests)
        return ["HINT"] * len(requests)

    def record(_, inputs, __):
        fed[torch.is_grad_enabled()] += "".join(tokenizer.batch_decode(inputs[0]))

    trainer = make_ricol_trainer(tmp_path, critic, options, max_rollouts=2, share_prefixes=False, tasks_per_rollout=1)
    trainer.model.get_input_embeddings().register_forward_hook(record)
    trainer.train()
    assert "Feedback: HINT" in fed[False] and "Goal: go to" in fed[True]
    assert "HINT" not in fed[True] and "Feedback" not in fed[True]
    assert all("facing" in text for text in hidden) and "facing" not in fed[True] + fed[False]


@pytest.mark.parametrize("lora", [False, True])
def test_the_update_does_not_depend_on_micro_batches_or_packing(tmp_path, lora):
    changes = []
    for size, share in [(1, False), (3, True), (64, True)]:
        options = SHORT | {"peft_config": LoraConfig(r=4, lora_alpha=32, task_type="CAUSAL_LM") if lora else None}
        settings = PLAIN_SGD | dict(per_device_train_batch_size=size, share_prefixes=share, learning_rate=1.0)
        changes.append(weight_change(make_ricol_trainer(tmp_path / str(size), patchy_critic, options, **settings)))
    for change in changes[1:]:
        assert_same_change(change, changes[0])


def test_a_request_holds_the_rest_of_its_episode(tmp_path):
    seen = []
    make_ricol_trainer(tmp_path, lambda requests: seen.extend(requests) or ["x"] * len(requests)).train()
    rows = saved_rows(tmp_path).to_list()
    for row, request in zip(rows, seen, strict=True):
        rest = [r for r in rows if (r["group"], r["episode"]) == (row["group"], row["episode"])][row["step"] :]
        assert (request.goal, request.success) == (row["goal"], row["success"])
        for name in ("observation", "action", "reward", "next_observation"):
            assert [getattr(step, name) for step in request.steps] == [r[name] for r in rest]


def test_it_trains_on_webshop_and_labels_the_use_of_an_expert(tmp_path):
    shop = WebShop.demo(pages="compact")
    options = {"environment_factory": shop, "train_dataset": shop.tasks("train")}
    trainer = make_ricol_trainer(tmp_path, ScriptedCritic(0.7), options, save_strategy="steps", learning_rate=1e-3)
    assert isinstance(trainer, GRPOTrainer) and weight_change(trainer).norm() > 0
    line, rows = trainer.state.log_history[0], saved_rows(tmp_path).to_list()
    right = [row["feedback"] == naming(row["expert_action"]) for row in rows]
    assert 0 < line["feedback/accuracy"] == pytest.approx(sum(right) / len(rows)) and not all(right)
    for metric, column in {"policy_shift": "feedback_probs", "target_shift": "target"}.items():
        moved = [np.abs(np.subtract(row["action_probs"], row[column])).sum() / 2 for row in rows]
        assert 0 < line[f"feedback/{metric}"] == pytest.approx(np.mean(moved), abs=1e-7)
    for metric, column in {"expert_prob_without": "action_probs", "expert_prob_with": "feedback_probs"}.items():
        expert = [row[column][row["actions"].index(row["expert_action"])] for row in rows]
        assert line[f"feedback/{metric}"] == pytest.approx(np.mean(expert))
    assert all(row["critic_uses_expert"] for row in rows)
    card = next(tmp_path.glob("checkpoint-*/README.md")).read_text()
    assert "trained-with-expert-feedback" in card and "Retrospective In-Context" in card


def test_long_feedback_keeps_its_end_and_control_tokens_stay_text(tmp_path):
    texts = {"long": "x" * 5000 + "go <|end|>", "short": "go <|end|>"}
    for name, text in texts.items():
        make_ricol_trainer(tmp_path / name, lambda r, text=text: [text] * len(r), max_feedback_length=10).train()
    long, short = (saved_rows(tmp_path / name).to_dict() for name in texts)
    assert long["target"] == short["target"] and set(long["feedback"]) == {texts["long"]}


@pytest.mark.parametrize(
    ("critic", "cause"),
    [
        (ScriptedCritic(), "no admissible `expert_action`"),
        (lambda requests: [" "] * len(requests), "None or blank"),
        (LocalCritic(tiny_model(), tiny_tokenizer(), max_new_tokens=3), "no conclusion that could be read"),
    ],
)
def test_a_rollout_without_usable_feedback_stops_the_run_with_the_cause(tmp_path, critic, cause):
    with pytest.raises(ValueError, match=f"no usable feedback on any .*{cause}"):
        make_ricol_trainer(tmp_path, critic).train()


def test_mostly_missing_feedback_is_warned_of_once(tmp_path, caplog):
    trainer = make_ricol_trainer(tmp_path, lambda r: ["x"] + [None] * (len(r) - 1), max_rollouts=2)
    trainer.train()
    assert trainer.state.global_step == 2 and caplog.text.count("usable feedback on only 1 of") == 1


def test_the_critic_cannot_be_the_policy():
    model, tasks = tiny_model(), Dataset.from_dict({"length": [1]})
    critic = LocalCritic(model, tiny_tokenizer())
    for policy in (model, get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))):
        with pytest.raises(ValueError, match="a copy of its own"):
            RICOLTrainer(policy, None, tasks, critic=critic, environment_factory=Corridor)


def test_a_suites_subclass_keeps_its_own_environments_and_a_plain_function_withholds_the_expert(tmp_path):
    made = []

    class Counting(BabyAI):
        def __call__(self):
            made.append(super().__call__())
            return made[-1]

    suite = Counting("GoToObj", captions="terse")
    for name, factory in {"informed": suite, "blind": lambda: suite()}.items():
        options = {"environment_factory": factory, "train_dataset": suite.tasks("train")}
        make_ricol_trainer(tmp_path / name, lambda r: ["x"] * len(r), options, num_generations=1).train()
        assert any(saved_rows(tmp_path / name)["expert_action"]) == (name == "informed")
    assert len(made) == 4


@pytest.mark.parametrize(
    "setting",
    [
        {"alpha": 2.0, "action_mode": "generate"},
        {"beta": 0.1},
        {"entropy_coef": 0.1},
        {"alpha": 0.5, "target": "ratio"},
        {"target": "x"},
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(tmp_path, setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}`"):
        RICOLConfig(str(tmp_path), **setting)


@pytest.mark.parametrize("target", ["product", "ratio"])
@pytest.mark.parametrize("lora", [False, True])
def test_the_starting_model_reads_the_feedback_however_far_the_policy_has_moved(tmp_path, lora, target):
    options = SHORT | {"peft_config": LoraConfig(task_type="CAUSAL_LM", lora_alpha=64) if lora else None}
    settings = dict(teacher="start", target=target, alpha=2.0, max_rollouts=2, learning_rate=0.02)
    make_ricol_trainer(tmp_path, lambda requests: ["HINT"] * len(requests), options, **settings).train()
    start, ending = tiny_model(), "<|end|>\n<|start|>assistant\n"
    for row in (row for row in saved_rows(tmp_path) if row["rollout"] == 1):
        informed_prompt = f"{row['prompt'].removesuffix(ending)}\nFeedback: HINT{ending}"
        with torch.no_grad():
            plain, informed = (
                action_logps(start, p, row["actions"], 30).exp() for p in (row["prompt"], informed_prompt)
            )
        played = torch.tensor(row["action_probs"])
        expected = played * (informed if target == "product" else informed / plain) ** 0.5
        assert (played - plain).abs().max() > 1e-4
        assert row["feedback_probs"] == pytest.approx(informed.tolist(), abs=1e-5)
        assert row["target"] == pytest.approx((expected / expected.sum()).tolist(), abs=1e-5)


def test_a_model_that_ignores_the_advice_is_reported_before_the_first_update(tmp_path, caplog):
    class Watcher(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            assert "The model hardly follows the feedback" in caplog.text

    options = {"environment_factory": GuidedCorridor, "callbacks": [Watcher()]}
    trainer = make_ricol_trainer(tmp_path, ScriptedCritic(), options)
    trainer.train()
    assert abs(trainer.state.log_history[0]["feedback/uptake"]) < 0.05
