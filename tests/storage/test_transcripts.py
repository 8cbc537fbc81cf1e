"""Logs of chats in, and episodes as chats out."""

import json

import pytest
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

from tests.tiny import make_imitation_trainer, make_trainer, tiny_model, weight_change
from tests.trainers.test_tools import QWEN, SIX, played, tagged
from tests.worlds import Abacus
from trl_agents import episodes_from_rollouts, load_rollouts
from trl_agents.cli import main
from trl_agents.credit import assign_credit
from trl_agents.envs import ToolAdapter
from trl_agents.report import view


def plain(way, reward):
    turns = [
        ("system", "Get home."),
        ("user", "A fork."),
        ("assistant", "look"),
        ("user", "A sign."),
        ("assistant", way),
    ]
    return {"task_id": "home", "reward": reward, "messages": [{"role": r, "content": text} for r, text in turns]}


def tau_bench(way, reward):
    turns = [{"role": "system", "content": "Get home."}, {"role": "user", "content": "A fork."}]
    for name, result in [("look", "A sign."), (way, "Dusk.")]:
        call = {"id": f"{way}{name}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        turns.append({"role": "assistant", "content": None, "tool_calls": [call]})
        turns.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return {"task_id": 7, "trial": int(reward), "reward": reward, "info": {}, "traj": turns}


def agent_traj(way, reward):
    turns = [("human", "Get home.", None), ("gpt", "OK.", False), ("human", "A fork.", None)]
    turns += [
        ("gpt", f"Thought: {way}?\nAction: look", True),
        ("human", "A sign.", None),
        ("gpt", f"Action: {way}", True),
    ]
    chat = [{"from": role, "value": text, "loss": loss} for role, text, loss in turns]
    return {"item_id": "walk_7", "reward": reward, "conversations": chat}


def log_file(folder, form):
    (path := folder / "log.jsonl").write_text(f"{json.dumps(form('right', 1.0))}\n{json.dumps(form('left', 0.0))}\n")
    return path


@pytest.mark.parametrize("form", [plain, tau_bench, agent_traj])
def test_a_log_of_chats_gets_credit_is_viewed_and_is_imitated(tmp_path, form):
    rows = load_rollouts(path := log_file(tmp_path, form))
    credit = assign_credit(rows, gae_lambda=0.0, gamma=1.0)
    assert list(credit["step_advantage"]) == pytest.approx([0, 0.5, 0, -0.5])
    assert rows[0]["action"] == rows[2]["action"] and rows[1]["observation"] == "A sign."
    view(path).save(tmp_path / "view.html")
    assert "A sign." in (tmp_path / "view.html").read_text()
    settings = dict(action_mode="tool" if form is tau_bench else "generate", history="transcript")
    trainer = make_imitation_trainer(
        tmp_path / "run", rows, {"environment_factory": None, "eval_dataset": None}, **settings
    )
    assert weight_change(trainer).norm() > 0


def test_a_message_that_cannot_be_read_is_named(tmp_path):
    def narrated(*ending):
        (episode := plain(*ending))["messages"][3]["role"] = "narrator"
        return episode

    with pytest.raises(ValueError, match=r"log.jsonl.*message 3: its role is 'narrator'"):
        load_rollouts(log_file(tmp_path, narrated))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_successful_episodes_are_exported_for_sft(tmp_path, suffix):
    options = {"environment_factory": lambda: ToolAdapter(Abacus(), success_reward=1)}
    _, episodes = played(tmp_path / "run", lambda seed: tagged(SIX if seed % 2 else SIX.replace("3", "4")), options)
    main(["export", str(tmp_path / "run"), "--successful", "--output", path := str(tmp_path / f"chats.{suffix}")])
    chats = load_dataset(suffix.removesuffix("l"), data_files=path, split="train", cache_dir=tmp_path / "cache")
    won = [episode for episode in episodes if episode.success]
    assert 0 < len(chats) == len(won) < len(episodes)

    args = SFTConfig(tmp_path / "sft", use_cpu=True, max_steps=1, max_length=None, save_strategy="no", bf16=False)
    trainer = SFTTrainer(tiny_model(vocab_size=len(QWEN)), args, train_dataset=chats, processing_class=QWEN)
    assert QWEN.decode(trainer.train_dataset[0]["input_ids"]) == won[0].steps[1].decision.prompt + "Done.<|im_end|>\n"
    assert [step.action for step in episodes_from_rollouts(load_rollouts(path))[0].steps] == [SIX, "Done."]


def test_exported_chats_are_the_transcripts_prompts(tmp_path):
    make_trainer(tmp_path / "run", history="transcript").train()
    main(["export", str(tmp_path / "run"), "--output", str(path := tmp_path / "chats.json")])
    for chat, episode in zip(
        json.loads(path.read_text()), episodes_from_rollouts(load_rollouts(tmp_path / "run")), strict=True
    ):
        text = "".join(f"<|start|>{one['role']}\n{one['content']}<|end|>\n" for one in chat["messages"])
        assert text == f"{episode.steps[-1].decision.prompt}{episode.steps[-1].action}<|end|>\n"
