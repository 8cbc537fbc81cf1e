"""Tasks and logs as pandas and spreadsheets save them, and runs that are larger than memory."""

import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pytest

from tests.credit.random_groups import shirt_group
from tests.report.test_page import write_long_run
from trl_agents import load_rollouts
from trl_agents.cli import main
from trl_agents.credit import assign_credit
from trl_agents.evaluation.tasks import name_tasks
from trl_agents.storage.sources import read_source

TASKS = [{"task_id": number, "code": f"00{number}", "note": 'a, "b"\nc;é'} for number in (10, 12, 13)]
SAVERS = {
    "tasks.parquet": pd.DataFrame.to_parquet,
    "tasks.csv": pd.DataFrame.to_csv,
    "excel.csv": lambda frame, path: frame.to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "tasks.tsv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
FRAME = pd.DataFrame(TASKS)
NOT_READ = [
    ("tasks.csv", FRAME.to_csv().encode("cp1252"), "Save it as UTF-8"),
    ("tasks.csv", b"My tasks,\nheight,rate\n1,2\n", "no name for column 2"),
    ("tasks.csv", b"height,height\n1,2\n", "two columns named 'height'"),
    *(
        ("tasks.json", text.encode(), "could be one task or a table")
        for text in (
            json.dumps({"easy": {"height": 1}, "hard": {"height": 9}}),
            json.dumps({"prompt": ["One?", "Two?"]}),
            json.dumps({"version": 1, "tasks": TASKS}),
        )
    ),
]


@pytest.mark.parametrize(("name", "content", "cause"), NOT_READ, ids=range(len(NOT_READ)))
def test_a_file_that_could_be_misread_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_source(tmp_path / name, are_tasks=True)


@pytest.mark.parametrize("name", SAVERS)
def test_tasks_that_pandas_saved(tmp_path, name):
    SAVERS[name](pd.DataFrame(TASKS, index=[0, 2, 3]), tmp_path / name)
    assert read_source(tmp_path / name, are_tasks=True).rows == TASKS


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("tasks.jsonl", {"start": [0, 0], "target": [2, 3]}),
        ("tasks.json", {"start": [0, 0], "target": [2, 3]}),
        ("tasks.json", {"prompt": [{"role": "user", "content": "Hi."}], "answers": ["Hello."]}),
        ("tasks.jsonl", {"steps": [{"go": 1}], "a": {"0": 1}}),
        ("tasks.json", {"task_id": "order", "basket": [{"item": "tea"}, {"item": "milk"}]}),
    ],
)
def test_a_file_of_one_task(tmp_path, name, task):
    (tmp_path / name).write_text(json.dumps(task))
    assert read_source(tmp_path / name, are_tasks=True).rows == [task]


def test_an_id_that_became_a_float_names_the_same_task():
    assert name_tasks([{"task_id": 10.0}, {"task_id": 10.5}]) == ["10", "10.5"]


@pytest.mark.parametrize("name", ["log.csv", "log.json"])
def test_a_log_that_pandas_saved_gets_the_same_credit(tmp_path, name):
    frame = pd.DataFrame(rows := shirt_group())
    if name.endswith(".csv"):
        frame.to_csv(tmp_path / name)
        with pytest.raises(ValueError, match="in CSV a list must be written as JSON"):
            load_rollouts(tmp_path / name)
        frame.assign(**{n: frame[n].map(json.dumps) for n in ("actions", "next_actions")}).to_csv(tmp_path / name)
    else:
        frame.to_json(tmp_path / name)
    assert assign_credit(load_rollouts(tmp_path / name))["advantage"][:] == assign_credit(rows)["advantage"][:]


@pytest.mark.slow
def test_a_run_is_mapped_and_gets_its_credit_group_by_group(tmp_path):
    write_long_run(tmp_path, 2)
    before, rows = pa.total_allocated_bytes(), load_rollouts(tmp_path)
    assert pa.total_allocated_bytes() - before < rows.data.nbytes / 20
    tracemalloc.start()
    main(["credit", str(tmp_path), "--method", "grpo", "--output", str(tmp_path / "credit.parquet")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.data.nbytes / 3 and len(load_rollouts(tmp_path / "credit.parquet")) == len(rows)
