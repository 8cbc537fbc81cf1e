"""Makes the table of docs/models.md. With TRL_AGENTS_WRITE_DOCS=1, a row that has changed is written there."""

import os
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.models.families import FAMILIES, model_and_tokenizer, saved_family
from tests.tiny import make_trainer, scrambling_parser, tiny_model, tiny_tokenizer, weight_change
from tests.worlds import Abacus, abacus_tasks
from trl_agents import Agent
from trl_agents.episodes import Query
from trl_agents.models.runner import ModelRunner
from trl_agents.models.scoring import score
from trl_agents.policy.backends.transformers import TransformersBackend

PAGE = Path(__file__).parents[2] / "docs/models.md"
SMALL = dict(max_episode_steps=2, updates_per_rollout=1, learning_rate=0.02, max_prompt_length=4000)
# Longer than the families' windows.
QUERY = Query(tuple(range(30, 130)), tuple((token, token + 1) for token in range(8)))


def logps(model, *queries):
    return torch.cat([one.logps for one in TransformersBackend(model, ModelRunner(2048, False)).score(queries)])


def assert_reloads(folder, trainer):
    before = logps(trainer.model, QUERY)
    trainer.train()
    trainer.save_model()
    loaded, after = Agent.from_pretrained(folder).model, logps(trainer.model, QUERY)
    assert type(loaded) is type(trainer.model) and not torch.allclose(before, after, atol=1e-3)
    assert torch.allclose(logps(loaded, QUERY), after, atol=1e-4)


def sharing(model):
    backend, fed = TransformersBackend(model, runner := ModelRunner(2048, True)), []
    backend.score([Query((1, 2), ((3,), (4,)))])
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel())):
        (shared,) = backend.score([QUERY])
    assert torch.allclose(shared.logps, logps(model, QUERY), atol=1e-4) and sum(fed) < 2 * len(QUERY.prompt)
    return "always" if runner.shortcuts.share_prefixes else "while acting"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_of_families(family, tmp_path):
    base = {"model": saved_family(family, tmp_path / "base"), "processing_class": None}
    assert_reloads(tmp_path / "full", trainer := make_trainer(tmp_path / "full", base, **SMALL))
    shares = sharing(trainer.model)

    lora = {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")}
    tools = {"environment_factory": Abacus, "train_dataset": abacus_tasks([6]), "eval_dataset": None}
    settings = SMALL | dict(action_mode="tool", max_completion_length=3, num_generations=2, entropy_coef=1.0)
    settings |= dict(tasks_per_rollout=1)
    assert_reloads(tmp_path / "lora", trainer := make_trainer(tmp_path / "lora", base | lora | tools, **settings))
    calls = "native" if trainer.player.mode.chat.tools.stop else "tags"

    _, template, _ = FAMILIES[family]
    row = f"| {family} | {shares} | {calls if template else 'tags, plain template'} |"
    if os.environ.get("TRL_AGENTS_WRITE_DOCS"):
        PAGE.write_text(re.sub(rf"(?m)^\| {re.escape(family)} \|.*", row, PAGE.read_text()))
    assert row in PAGE.read_text().splitlines()


@pytest.mark.parametrize("family", ["Gemma 3", "Mistral", "Qwen3 MoE", "LFM2"])
def test_replies_and_updates_are_those_of_the_plain_path(family, tmp_path):
    def change(share):
        model, tokenizer = model_and_tokenizer(family)
        parts = {"model": model, "processing_class": tokenizer, "action_parser": scrambling_parser}
        settings = SMALL | dict(action_mode="generate", optim="sgd", share_prefixes=share, prompt_style="brief")
        return weight_change(make_trainer(tmp_path / str(share), parts, **settings))

    plain = change(False)
    assert (change(True) - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("share", [True, False])
def test_with_longrope_a_long_prompt_does_not_change_a_short_ones_score(share):
    model, long = model_and_tokenizer("Phi-3.5")[0], Query((*QUERY.prompt, *range(200)), QUERY.replies)
    together = TransformersBackend(model, ModelRunner(9000, share)).score([QUERY, long])
    for query, scores in zip([QUERY, long], together, strict=True):
        assert torch.allclose(scores.logps, score(model, [query], share_prefixes=False)[0].logps, atol=1e-4)


def test_only_the_language_model_learns(tmp_path):
    model, tokenizer = model_and_tokenizer("Qwen3.5")
    make_trainer(tmp_path, {"model": model, "processing_class": tokenizer}, trainable_layers=1)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert trained and all("language_model.layers.1." in name for name in trained)


def test_an_adapter_with_a_name_of_its_own(tmp_path, saved_model):
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = get_peft_model(type(tiny_model()).from_pretrained(saved_model), lora, adapter_name="corridor")
    assert_reloads(tmp_path, trainer := make_trainer(tmp_path, {"model": model}, beta=0.1, **SMALL))
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("fault", ["lost", "surplus", "lost from the model"])
def test_weights_that_do_not_fit_are_refused(tmp_path, saved_model, fault):
    lora = None if "model" in fault else LoraConfig(task_type="CAUSAL_LM")
    make_trainer(tmp_path, {"model": saved_model, "peft_config": lora}).save_model()
    tensors = load_file(path := next(tmp_path.glob("*.safetensors")))
    name, tensor = tensors.popitem()
    save_file(
        tensors | ({name: tensor, name.replace(".1.", ".7."): tensor.clone()} if fault == "surplus" else {}), path
    )
    with pytest.raises(ValueError, match=r"does not fit|lacks 1 of the weights"):
        Agent.from_pretrained(tmp_path)


def test_mistral_commons_tokenizer_is_refused_by_name(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.__class__ = type("MistralCommonBackend", (type(tokenizer),), {"tokenizer": object()})
    with pytest.raises(ValueError, match="mistral-common"):
        make_trainer(tmp_path, {"processing_class": tokenizer})
