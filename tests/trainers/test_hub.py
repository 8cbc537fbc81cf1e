"""Uploads, through the real Hub client, to a stand-in on loopback."""

import re
import time

import pytest
from datasets import load_dataset
from huggingface_hub import DatasetCard, ModelCard
from huggingface_hub.errors import HfHubHTTPError
from peft import LoraConfig

from tests.tiny import make_ricol_trainer, make_trainer, saved_rows
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, push_rollouts
from trl_agents.envs import BabyAI
from trl_agents.recipes import train_and_report
from trl_agents.reflection import ScriptedCritic

TOKEN = "hf_not_a_real_token"
PUSHING = dict(push_to_hub=True, hub_token=TOKEN, save_strategy="steps", save_steps=4)


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint", "end"])
def test_the_model_repository_never_gets_rollouts_or_the_token(hub, tmp_path, strategy):
    folder = tmp_path / "walker"
    trainer = make_trainer(folder, max_rollouts=3, max_steps=9, hub_strategy=strategy, hub_always_push=True, **PUSHING)
    (folder / "private notes.txt").write_text("room 0")
    trainer.train()
    assert (folder / "checkpoint-9/pending_updates.json.gz").exists()
    assert bool(hub.uploaded) == (strategy != "end")
    trainer.save_model()
    files = hub.repositories["models/me/walker"]
    assert files["model.safetensors"] == (folder / "model.safetensors").read_bytes()
    assert ("last-checkpoint/optimizer.pt" in files) == (strategy == "checkpoint") and len(saved_rows(folder))
    for name, content in hub.uploaded:
        assert not name.endswith((".parquet", ".gz", "INCOMPLETE")) and b"room 0" not in content
        assert TOKEN.encode() not in content, name


@pytest.mark.parametrize("lora", [False, True])
def test_an_agent_from_the_hub_plays_as_the_trainer_does(hub, tmp_path, saved_model, lora):
    options = {"model": saved_model, "peft_config": LoraConfig(task_type="CAUSAL_LM") if lora else None}
    trainer = make_trainer(
        tmp_path / "out", options, hub_model_id="lab/walker", learning_rate=0.1, eval_temperature=30
    )
    trainer.train()
    tasks = corridor_tasks([1, 2, 3] * 4)
    metrics = trainer.evaluate(tasks)
    trainer.push_to_hub(token=TOKEN)
    episodes = Agent.from_pretrained("lab/walker").play(Corridor, tasks)
    assert sum(len(episode.steps) for episode in episodes) == metrics["eval_environment_steps"]
    card = ModelCard(hub.repositories["models/lab/walker"]["README.md"].decode())
    assert f"| eval (temperature 30) | 4 | 12 | {metrics['eval_success_rate']:.3f} |" in card.text
    assert card.data.library_name == ("peft" if lora else "transformers") and saved_model not in str(card)


def test_the_card_names_what_was_done_and_its_example_runs(hub, tmp_path):
    babyai = BabyAI("GoToObj", "move", "terse")
    options = dict(environment_factory=babyai, train_dataset=babyai.tasks("train"), eval_dataset=None)
    trainer = make_ricol_trainer(
        tmp_path / "out", ScriptedCritic(), options, max_episode_steps=2, alpha=2.5, **PUSHING
    )
    results = train_and_report(trainer, babyai.tasks("test").select([0]))
    card = hub.repositories["models/me/out"]["README.md"].decode()
    for words in ("RICOL", "Retrospective In-Context", "BabyAI('GoToObj'", "| alpha | 2.5 |", "expert, so"):
        assert words in card
    assert f"| test_after (temperature 0.4) | 4 | 1 | {results['success_after']:.3f} |" in card
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    assert len(names["episodes"]) == 8


def test_users_text_stays_text_in_the_card(tmp_path):
    make_trainer(tmp_path).create_model_card(model_name="<b>[x](y)</b>\n# _z_")
    assert not re.search(r"<b>|\[x\]|\n# _z|_z_", (tmp_path / "README.md").read_text())


@pytest.mark.parametrize("failing", [{"/commit/": 403}, {"/api/": 500}])
def test_a_failed_upload_is_reported_and_never_ends_training(hub, tmp_path, caplog, monkeypatch, failing):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _, sleep=time.sleep: sleep(0.001))
    hub.failing = failing
    trainer = make_trainer(tmp_path / "walker", max_rollouts=2, **PUSHING)
    trainer.train()
    trainer.save_model()
    assert trainer.state.global_step == 8 and (tmp_path / "walker/model.safetensors").exists()
    assert caplog.text.count("An upload to the Hub failed") >= 2 and not hub.uploaded
    with pytest.raises(HfHubHTTPError):
        trainer.push_to_hub()
    hub.failing = {}
    trainer.push_to_hub()
    assert "model.safetensors" in hub.repositories["models/me/walker"]


def test_a_token_that_is_refused_shows_before_training(hub, tmp_path):
    hub.failing = {"/api/": 401}
    with pytest.raises(HfHubHTTPError, match="401"):
        make_trainer(tmp_path, **PUSHING)


@pytest.mark.parametrize("how", ["config", "keyword", "later"])
def test_a_model_that_is_meant_to_be_private_does_not_go_to_a_public_repository(hub, tmp_path, how):
    public = make_trainer(tmp_path / "first", hub_model_id="me/walker", hub_token=TOKEN)
    public.push_to_hub()
    hub.uploaded.clear()
    with pytest.raises(ValueError, match="me/walker exists and is public"):
        if how == "config":
            make_trainer(tmp_path / "walker", hub_private_repo=True, **PUSHING)
        elif how == "keyword":
            make_trainer(tmp_path / "walker").push_to_hub(private=True, token=TOKEN)
        else:
            public.push_to_hub(private=True)
    assert not hub.uploaded
    make_trainer(tmp_path / "new", hub_private_repo=True, hub_token=TOKEN).push_to_hub()
    assert hub.private["models/me/new"] and hub.uploaded


def test_rollouts_become_a_private_dataset_with_a_card(hub, tmp_path):
    make_trainer(tmp_path / "longer", max_rollouts=3).train()
    push_rollouts(tmp_path / "longer/rollouts", "walks", token=TOKEN)
    trainer = make_trainer(tmp_path / "out", max_rollouts=2, seed=1, hub_token=TOKEN)
    trainer.train()
    assert trainer.push_rollouts_to_hub("walks") == f"{hub.url}/datasets/me/walks"

    files = hub.repositories["datasets/me/walks"]
    for name, content in files.items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    rows = load_dataset(str(tmp_path / "clone"), split="train", cache_dir=str(tmp_path / "cache"))
    assert rows.to_dict() == saved_rows(tmp_path / "out").to_dict() and hub.private["datasets/me/walks"]
    text = DatasetCard(files["README.md"].decode()).text
    assert f"| steps | {len(rows)} |" in text and 'load_dataset("me/walks"' in text


def test_rollouts_do_not_go_to_a_public_repository_unless_that_is_asked_for(hub, tmp_path):
    make_trainer(tmp_path).train()
    push_rollouts(tmp_path, "walks", private=False, token=TOKEN)
    hub.uploaded.clear()
    with pytest.raises(ValueError, match="is public"):
        push_rollouts(tmp_path, "walks", token=TOKEN)
    assert not hub.uploaded


def test_the_card_of_the_best_model_has_that_models_figures(tmp_path):
    when = dict(save_strategy="steps", save_steps=4, eval_strategy="steps", eval_steps=4)
    trainer = make_trainer(tmp_path, max_rollouts=2, load_best_model_at_end=True, **when)
    trainer.train()
    trainer.evaluate(metric_key_prefix="test")
    trainer.save_model()
    card = (tmp_path / "README.md").read_text()
    assert "1 rollouts and 4 updates" in card and card.count("(temperature 0.4) | 4 |") == 2
