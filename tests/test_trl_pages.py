"""The pages whose examples need more than tests/test_docs.py has: the real `GRPOTrainer`, and a real server."""

import difflib
import re
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer

from benchmarks.served_agent import transformers_serve
from tests.chats import dictating
from tests.tiny import make_quick_trainer, tiny_model, tiny_tokenizer
from tests.trainers.test_tools import QWEN, tagged, tool_trainer
from trl_agents import Agent, ImitationConfig, ImitationTrainer, episodes_from_rollouts, load_rollouts
from trl_agents.cli import main

DOCS = Path(__file__).parents[1] / "docs"
SWAPPED = {"from trl ": "from trl_agents ", "GRPOConfig": "ShadowConfig", "GRPOTrainer": "ShadowTrainer"}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def on_a_tiny_model(text):
    tiny_model(vocab_size=len(QWEN), eos_token_id=QWEN.eos_token_id, num_hidden_layers=1).save_pretrained("tiny")
    QWEN.save_pretrained("tiny")
    return re.sub(r"(max_steps(=|: ))40", r"\g<1>1", text.replace("Qwen/Qwen2.5-0.5B-Instruct", "tiny"))


def counting(prompt, seed):
    counts = re.findall(r"<tool_response>\n(\d+)", prompt)
    if counts:
        return str(3 * int(counts[0]) + seed % 2)
    return tagged('{"name": "count", "arguments": {"item": "jam"}}')


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_script_runs_on_the_real_grpo_trainer(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    scope = {}
    exec(on_a_tiny_model(blocks("from-grpo.md", "python")[0]), scope)
    assert type(scope["trainer"]).__name__ == "GRPOTrainer" and scope["trainer"].state.global_step == 1


@pytest.mark.slow
def test_the_script_runs_with_only_the_names_changed():
    before = blocks("from-grpo.md", "python")[0]
    after = re.sub("|".join(SWAPPED), lambda name: SWAPPED[name[0]], before)
    changes = [
        line[0] + line[2:] for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line[0] in "+-"
    ]
    assert changes == [line for line in blocks("from-grpo.md", "diff")[0].splitlines() if line.startswith(("+", "-"))]
    with dictating(QWEN, counting):
        exec(on_a_tiny_model(after), {})
    episodes = episodes_from_rollouts(load_rollouts("out"))
    assert {(int(one.final_answer) - one.task["total"], one.total_reward) for one in episodes} == {(0, 1), (1, 0)}


@pytest.mark.slow
def test_the_yaml_file_runs():
    Path("pantry.py").write_text(blocks("from-grpo.md", "python")[0].partition("trainer = ")[0])
    Path("questions.jsonl").write_text('{"prompt": "How many?", "stock": {"jam": 1, "honey": 2}, "total": 3}')
    Path("run.yaml").write_text(on_a_tiny_model(blocks("from-grpo.md", "yaml")[0]))
    with dictating(QWEN, counting):
        main(["train", "--config", "run.yaml"])
    assert {episode.total_reward for episode in episodes_from_rollouts(load_rollouts("out"))} == {0, 1}


@pytest.mark.slow
def test_an_agent_answers_behind_transformers_serve_as_in_its_trainer():
    """Its template has no tools, so only the saved one can show them, and only the saved parser read its calls."""
    client_code, call = blocks("serving.md", "python")[1].split("\n\n\nanswer = ")
    scope = {}
    exec(client_code, scope)
    rows, chats = [], []
    for item, count in [("nails", "40"), ("screws", "7")]:
        question = {"role": "user", "content": f"How many {item} are left?"}
        looking = {"role": "assistant", "tool_calls": [{"function": {"name": "stock", "arguments": {"item": item}}}]}
        ending = [{"role": "tool", "content": count}, {"role": "assistant", "content": f"{count} left."}]
        chats.append({"messages": [question, looking, *ending], "tools": [scope["get_json_schema"](scope["stock"])]})
        rows.append({"prompt": [question]})
    course = dict(tasks_per_rollout=2, updates_per_rollout=1, num_train_epochs=150, learning_rate=1e-2)
    quiet = dict(use_cpu=True, save_strategy="no", logging_strategy="no", disable_tqdm=True, save_rollouts=False)
    config = ImitationConfig("out", eval_temperature=0, max_episode_steps=4, **course | quiet)
    trainer = ImitationTrainer(
        tiny_model(), config, demonstrations=chats, tools=[scope["stock"]], processing_class=tiny_tokenizer()
    )
    trainer.train()
    trainer.save_model()
    episodes, _ = trainer.evaluate_episodes(Dataset.from_list(rows))
    assert [(len(one.steps), one.final_answer) for one in episodes] == [(2, "40 left."), (2, "7 left.")]
    with transformers_serve("out") as url:
        exec(client_code.replace("http://127.0.0.1:8000/v1", url), scope)
        assert [eval(call, scope), scope["ask"]("How many screws are left?")] == ["40 left.", "7 left."]


@pytest.mark.slow
def test_an_agent_acts_in_process_and_an_adapter_is_merged():
    make_quick_trainer("me/my-agent", {"prompt_builder": None}).save_model()
    tool_trainer("adapter", {"peft_config": LoraConfig()}, tiny_tokenizer()).save_model()
    scope = {}
    in_process, _, merging = blocks("serving.md", "python")
    exec(in_process + merging, scope)
    assert scope["action"] in ("ask", "serve tea") and Agent.from_pretrained("merged").settings.action_mode == "tool"
    merged, saved = (AutoTokenizer.from_pretrained(folder) for folder in ("merged", "adapter"))
    assert (merged.chat_template, merged.response_template) == (saved.chat_template, saved.response_template)
