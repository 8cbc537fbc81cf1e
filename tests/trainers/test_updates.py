"""The weight update is the right one, however the work is cut up."""

from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig
from trl import GRPOTrainer

from benchmarks.baseline import use_baseline
from tests.tiny import (
    PLAIN_SGD,
    SHORT,
    assert_same_change,
    make_trainer,
    saved_rows,
    tiny_model,
    tiny_tokenizer,
    weight_change,
    weights,
)
from tests.worlds import corridor_tasks
from trl_agents.objectives.policy_gradient import PolicyGradient

MODES = ["choose", "generate"]
ALL_TERMS = PLAIN_SGD | dict(beta=0.5, entropy_coef=0.1, updates_per_rollout=2)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_two_updates_do_not_depend_on_micro_batches_or_packing(tmp_path, mode, lora):
    variants = [
        dict(per_device_train_batch_size=1, share_prefixes=False),
        dict(per_device_train_batch_size=3, per_device_eval_batch_size=3),
        dict(per_device_train_batch_size=64),
        dict(per_device_train_batch_size=64, max_packed_tokens=300, gradient_checkpointing=True),
    ]
    changes = []
    for i, variant in enumerate(variants):
        options = {"peft_config": LoraConfig(r=4, lora_alpha=32, task_type="CAUSAL_LM") if lora else None}
        trainer = make_trainer(tmp_path / str(i), options, action_mode=mode, **ALL_TERMS, **variant)
        changes.append(weight_change(trainer))
        assert trainer.state.global_step == 2 and trainer.state.log_history[1]["kl"] > 0
    for change in changes[1:]:
        assert_same_change(change, changes[0])


@pytest.mark.parametrize("mode", MODES)
def test_the_update_equals_one_worked_out_from_plain_forward_passes(tmp_path, monkeypatch, mode):
    episodes, prepare = [], PolicyGradient.prepare
    monkeypatch.setattr(PolicyGradient, "prepare", lambda self, r: episodes.extend(r.episodes) or prepare(self, r))
    settings = dict(updates_per_rollout=1, num_iterations=3, epsilon=0.01, epsilon_high=0.02, delta=1.03)
    trainer = make_trainer(tmp_path, SHORT, action_mode=mode, **ALL_TERMS | settings | {"learning_rate": 0.3})
    change = weight_change(trainer)
    assert any(line.get("clip_ratio/region_mean") for line in trainer.state.log_history)

    model, start, temperature = tiny_model(), tiny_model().requires_grad_(False), trainer.args.temperature
    draws = [step.decision.response for episode in episodes for step in episode.steps]

    def policy(model, draw):
        """Log-probabilities [units, choices], and each unit's choice."""
        prompt, replies = draw.query.prompt, draw.query.replies
        logits = [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for reply in replies]
        if mode == "generate":
            return (logits[0] / temperature).log_softmax(-1), torch.tensor(replies[0])[:, None]
        sums = [x.log_softmax(-1)[range(len(reply)), reply].sum() for x, reply in zip(logits, replies, strict=True)]
        return (torch.stack(sums) / temperature).log_softmax(-1)[None], torch.tensor([[draw.chosen]])

    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(3):
        losses = []
        for draw, advantage in zip(draws, saved_rows(tmp_path)["advantage"], strict=True):
            (new, taken), (old, _) = policy(model, draw), policy(start, draw)
            ratio = (new - old).gather(1, taken)[:, 0].exp()
            gain = torch.minimum(ratio.clamp(max=1.03) * advantage, ratio.clamp(0.99, 1.02) * advantage)
            kl = (new.exp() * (new - old)).sum(-1) if mode == "choose" else (1 / ratio + ratio.log() - 1) * ratio
            losses.append(-gain + 0.5 * kl + 0.1 * (new.exp() * new).sum(-1))
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
    assert_same_change(change, weights(model) - weights(start))


def test_the_loss_gets_the_sampled_ids_even_where_their_text_would_encode_differently(tmp_path, monkeypatch):
    batches, loss = [], PolicyGradient.loss
    monkeypatch.setattr(PolicyGradient, "loss", lambda s, b: batches.append(b) or loss(s, b))
    trainer = make_trainer(tmp_path, action_mode="generate", updates_per_rollout=1, epsilon=1e-4)
    trainer.train()
    tokenizer, replies = tiny_tokenizer(), [s.response.query.replies[0] for b in batches for s in b.samples]
    assert any(tuple(tokenizer.encode(tokenizer.decode(reply))) != reply for reply in replies)
    assert trainer.state.log_history[0]["clip_ratio/region_mean"] == 0


def test_a_model_that_has_been_through_a_trainer_still_gets_a_frozen_reference(tmp_path):
    used = make_trainer(tmp_path / "first").model
    expected = weight_change(make_trainer(tmp_path / "fresh", SHORT, **ALL_TERMS))
    second = make_trainer(tmp_path / "second", SHORT | {"model": used}, **ALL_TERMS)
    assert_same_change(weight_change(second), expected)
    assert second.state.log_history[1]["kl"] > 0


def test_dropout_that_is_no_module_is_off_too(tmp_path):
    expected = weight_change(make_trainer(tmp_path / "without", SHORT, **ALL_TERMS))
    trainer = make_trainer(tmp_path / "with", SHORT | {"model": tiny_model(attention_dropout=0.5)}, **ALL_TERMS)
    assert_same_change(weight_change(trainer), expected)


@pytest.mark.parametrize("mode", MODES)
def test_samples_without_a_gradient_are_not_computed_and_change_nothing(tmp_path, monkeypatch, mode):
    counts, loss = [], PolicyGradient.loss
    monkeypatch.setattr(PolicyGradient, "loss", lambda s, b: counts.append(len(b.samples)) or loss(s, b))
    # No episode reaches the end of the long corridor.
    options = {"train_dataset": corridor_tasks([1, 9])}
    settings = PLAIN_SGD | dict(action_mode=mode, format_penalty=0.0, updates_per_rollout=1)
    change = weight_change(make_trainer(tmp_path / "ours", options, **settings))
    advantages = saved_rows(tmp_path / "ours")["advantage"]
    assert sum(counts) == sum(map(bool, advantages)) < len(advantages)
    counts.clear()
    assert_same_change(
        change, weight_change(make_trainer(tmp_path / "stock", options, share_prefixes=False, **settings))
    )
    assert sum(counts) == len(advantages)


@pytest.mark.parametrize("mode", MODES)
def test_the_benchmarks_baseline_is_trls_own_scoring_and_makes_the_same_update(tmp_path, mode):
    trainer = use_baseline(make_trainer(tmp_path / "baseline", SHORT, action_mode=mode, **ALL_TERMS))
    expected = weight_change(make_trainer(tmp_path / "ours", SHORT, action_mode=mode, **ALL_TERMS))
    name = "_get_per_token_logps_and_entropies"
    with patch.object(GRPOTrainer, name, autospec=True, side_effect=getattr(GRPOTrainer, name)) as scoring:
        assert_same_change(weight_change(trainer), expected)
    assert scoring.call_count >= 4


@pytest.mark.parametrize("mode", MODES)
def test_a_recurrent_model_falls_back_with_a_notice_and_the_same_update(tmp_path, caplog, mode):
    def change(name, **settings):
        options = SHORT | {"model": tiny_model("lfm2", layer_types=["conv", "full_attention"])}
        return weight_change(make_trainer(tmp_path / name, options, action_mode=mode, **ALL_TERMS, **settings))

    assert_same_change(change("default"), change("stock", share_prefixes=False))
    assert caplog.text.count("Prefixes are not shared") == 1


def test_the_reference_model_scores_a_rollout_once_however_many_passes_there_are(tmp_path):
    trainer, passes = make_trainer(tmp_path, num_iterations=3, **ALL_TERMS), []
    trainer.ref_model.register_forward_hook(lambda *_: passes.append(trainer.state.global_step))
    trainer.train()
    assert set(passes) == {0} and trainer.state.log_history[5]["kl"] > 0
