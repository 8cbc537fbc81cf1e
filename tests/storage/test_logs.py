"""Other frameworks' logs, through `trl-agents credit`."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

from tests.credit.random_groups import random_group, shirt_group, write_lines
from tests.tiny import make_trainer
from trl_agents import load_rollouts, push_rollouts
from trl_agents.cli import main
from trl_agents.credit import assign_credit

ROWS = [row | {"note": f"é{i}"} for i, row in enumerate(random_group(1) + random_group(2, group=1))]
EXPECTED = dict(zip((row["note"] for row in ROWS), assign_credit(ROWS)["advantage"], strict=True))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def credit(source, *flags, output="out.parquet"):
    main(["credit", str(source), "--output", output, *flags])
    return load_rollouts(output)


def by_note(result):
    return pytest.approx(dict(zip(result["note"], result["advantage"], strict=True)))


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def as_text(rows):
    return [row | {n: str(row[n]) for n in ("group", "step", "reward", "terminated", "truncated")} for row in rows]


LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
FORMS = {
    "lines": "\n".join(LINES).encode(),
    "BOM, CRLF and blank lines": ("\r\n" + "\r\n\r\n".join(LINES) + "\r\n \r\n").encode("utf-8-sig"),
    "UTF-16": "\n".join(LINES).encode("utf-16"),
    "columns": json.dumps(Dataset.from_list(ROWS).to_dict()).encode(),
    "two files joined": b"".join(f"{line}\r".encode("utf-8-sig") for line in LINES),
    "shuffled": "\n".join(random.Random(0).sample(LINES, len(LINES))).encode(),
    "values as text": json.dumps(as_text(ROWS[::2]) + ROWS[1::2]).encode(),
    "a list": json.dumps(ROWS, indent=2).encode(),
    "steps from 1": json.dumps([row | {"step": row["step"] + 1} for row in ROWS]).encode(),
    "no steps": json.dumps(without(ROWS, "step")).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_json_however_it_was_saved_gives_the_same_credit(tmp_path, form):
    (tmp_path / "log.json").write_bytes(FORMS[form])
    assert by_note(credit("log.json")) == EXPECTED


@pytest.mark.parametrize("output", ["out.parquet", "out.jsonl", "out.json"])
def test_parquet_and_saved_datasets_come_back_whole_and_in_order(tmp_path, output):
    pq.write_table(pa.Table.from_pylist(ROWS), "log.parquet")
    DatasetDict(a=Dataset.from_list(ROWS[:1]), b=Dataset.from_list(ROWS)).save_to_disk("saved")
    for source in (["log.parquet"], ["saved", "--split", "b"], ["saved/b"]):
        result = credit(*source, output=output)
        assert result.select_columns(list(ROWS[0])).to_list() == ROWS
        assert list(result["advantage"]) == list(EXPECTED.values())
    with pytest.raises(SystemExit, match="saved has the splits a, b"):
        credit("saved")


def test_a_runs_own_credit_is_reproduced_from_its_folder_and_from_the_hub(tmp_path, hub):
    make_trainer(tmp_path / "run", gamma=0.5, credit_method="gigpo", scale_rewards="group").train()
    stored = list(load_rollouts("run")["advantage"])
    assert any(stored) and list(credit("run")["advantage"]) == stored
    assert list(credit("run", "--method", "shadow")["advantage"]) != stored
    push_rollouts("run", "me/steps", token="hf_not_a_real_token")
    flags = ["--gamma", "0.5", "--method", "gigpo", "--scale_rewards", "group"]
    assert list(credit("me/steps", *flags)["advantage"]) == stored


def test_columns_are_mapped_and_those_in_the_way_are_kept(tmp_path):
    theirs = [
        row | {"obs": full["observation"], "info": {"paid": full["reward"]}, "reward": "high", "score": "A+"}
        for row, full in zip(without(ROWS, "observation"), ROWS, strict=True)
    ]
    result = credit(
        write_lines(tmp_path / "log.jsonl", theirs), "--column=observation=obs", "--column=reward=info.paid"
    )
    assert by_note(result) == EXPECTED
    assert (result[0]["original_reward"], result[0]["original_score"]) == ("high", "A+")


def test_next_states_are_derived(tmp_path):
    bare = without(shirt_group(), "step", "next_observation", "next_actions", "truncated")
    result = credit(write_lines(tmp_path / "log.jsonl", bare))
    assert list(result["advantage"]) == list(assign_credit(shirt_group())["advantage"])
    assert list(result["next_observation"][:5]) == ["results page", *["item page"] * 3, None]


def test_an_episode_may_be_one_row_with_its_reward(tmp_path):
    rows = shirt_group()
    episodes = [
        {"task": "shirt", "won": rows[start + 4]["reward"], "terminated": True}
        | {
            "steps": [
                {name: row[name] for name in ("observation", "actions", "action")} for row in rows[start : start + 5]
            ]
        }
        for start in range(0, len(rows), 5)
    ]
    result = credit(write_lines(tmp_path / "log.jsonl", episodes), "--column=group=task", "--column=reward=won")
    assert list(result["advantage"]) == list(assign_credit(rows)["advantage"])


def test_an_end_that_was_not_logged_is_no_evidence_but_its_reward_is(tmp_path):
    def episode(number, *steps):
        return [dict(group=0, episode=number, observation=o, action=a, reward=r) for o, a, r in steps]

    # Both reach "hall" and walk on. One is cut off there, so all that is known of the two halls agrees.
    rows = episode(0, ("start", "left", 0), ("hall", "walk", 0))
    rows += episode(1, ("start", "right", 0), ("hall", "walk", 0), ("exit", "leave", 8))
    flags = ["--gamma", "1", "--dca_weight", "0"]
    assert credit(write_lines(tmp_path / "log.jsonl", rows), *flags)[1]["value"] == 4
    rows[1]["reward"] = 2
    assert credit(write_lines(tmp_path / "log.jsonl", rows), *flags)[1]["value"] == 2


def lines(rows):
    return "\n\n".join(map(json.dumps, rows)).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines(without(ROWS, "reward")), "log, line 1 has no column `reward`.*--column reward=NAME"),
        (lines(ROWS[:2] + without(ROWS[2:], "action")), "log, line 5 has no column `action`"),
        (lines([ROWS[0], ROWS[1] | {"reward": "lots"}]), "log, line 3: `reward` is 'lots'"),
        (lines([ROWS[0], ROWS[1] | {"reward": None}]), "log, line 3: `reward` is None"),
        (lines(shirt_group()[:4:2]), "log, line 3 is step 2 .* no step 1"),
        (lines([ROWS[0] | {"format_version": 2}]), "log .* has format_version 2.*Upgrade"),
        (lines(ROWS[:3])[:-9], "log, line 5, is not valid JSON.*cut short"),
        (b"PAR1\x15\x04", "log is not a whole Parquet file.*cut short"),
        (b"group,episode\n0,0\n", "log, line 1, is not valid JSON.*The formats are"),
        (json.dumps(ROWS[:2], indent=1).replace("}", "},", 1).encode(), r"log, line \d\d, is not valid JSON"),
        (json.dumps({"run": "a", "data": ROWS}).encode(), "read as one row, since it is no list of rows"),
        (b"[1, 2]", "log, row 0 is 1, but must be an object"),
        (b"\n", "log has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_row_and_the_cause(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        credit("log")
    assert not (tmp_path / "out.parquet").exists()


def test_the_input_is_never_replaced(tmp_path):
    (tmp_path / "logs").mkdir()
    before = write_lines(tmp_path / "logs/a.jsonl", ROWS).read_bytes()
    for source, output in [("logs/a.jsonl", "logs/../logs/a.jsonl"), ("logs", "logs/b.jsonl")]:
        with pytest.raises(SystemExit, match="would replace the input"):
            credit(source, output=output)
    assert (tmp_path / "logs/a.jsonl").read_bytes() == before


def test_a_logs_own_credit_and_structured_values_are_kept(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    rows = [row | {"value": 123, "advantage": -9.0, "prompt": chat} for row in ROWS]
    for row in rows:
        for name in ("observation", "next_observation"):
            pairs = [("text", row[name]), ("kind", "page")]
            row[name] = dict(pairs if row["step"] % 2 else pairs[::-1])
    result = credit(write_lines(tmp_path / "log.jsonl", rows))
    assert by_note(result) == EXPECTED
    assert [result[0][f"original_{name}"] for name in ("value", "advantage", "prompt")] == [123, -9, chat]


@pytest.mark.parametrize(("of_steps", "rewards", "kept"), [([0, 0], [0, 5], None), ([1, 2], [1, 2], 5)])
def test_an_episodes_reward_is_never_lost(tmp_path, of_steps, rewards, kept):
    steps = [{"observation": "a", "action": "b", "reward": reward} for reward in of_steps]
    result = credit(write_lines(tmp_path / "log.jsonl", [{"group": "g", "reward": 5, "steps": steps}]))
    assert list(result["reward"]) == rewards and result[0].get("episode_reward") == kept


def test_iterations_of_training_are_not_merged_in_silence(tmp_path, caplog):
    rows = [{"group": "g", "episode": 0, "rollout": n, "observation": "a", "action": "b", "reward": n} for n in (0, 1)]
    with pytest.raises(SystemExit, match="line 2 goes on with an episode of another `rollout`"):
        credit(write_lines(tmp_path / "log.jsonl", rows))
    credit(write_lines(tmp_path / "log.jsonl", [row | {"episode": row["rollout"]} for row in rows]))
    assert "'g' has episodes of several rollouts" in caplog.text


@pytest.mark.parametrize("change", [{"observation": None}, {"actions": {"clickables": ["a"]}}])
def test_what_would_make_all_states_alike_is_refused(tmp_path, change):
    with pytest.raises(SystemExit, match=f"line 1: `{min(change)}` is"):
        credit(write_lines(tmp_path / "log.jsonl", [row | change for row in ROWS]))


def test_another_method_does_not_inherit_a_runs_scaling(tmp_path, capsys):
    make_trainer(tmp_path / "run", credit_method="grpo", scale_rewards="group", gamma=0.5).train()
    credit("run", "--credit_method", "gigpo")
    assert "method=gigpo, gamma=0.5" in (printed := capsys.readouterr().out) and "scale_rewards=none" in printed
