"""What an evaluation records: enough to tell it from any other, and no secret."""

import itertools
import json
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.worlds import Corridor, Silent, corridor_tasks
from trl_agents._utils.fingerprints import options_checksum
from trl_agents.cli import main
from trl_agents.evaluation import Endpoint, Evaluation, compare, evaluate
from trl_agents.reflection import EndpointCritic

SECRET = "sk-MADE-UP-1234"
TASKS = [{"task_id": 0}, {"task_id": 1}]
LEVEL = 0


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Remote(Silent):
    def __init__(self, *options, **keywords):
        pass


@dataclass
class Factory:
    key: object

    def __call__(self):
        return Remote()

    def make(self):
        return Remote()


def with_class_attribute(value):
    return type("Configured", (Remote,), {"level": value, "__module__": __name__})


def with_tool(value):
    def look() -> str:
        """Look."""
        return str(len(value))

    return [look]


def with_a_map(value):
    rooms = [{"name": value} for _ in range(9)]
    for room in rooms:
        room["doors"] = list(rooms)
    return partial(Remote, rooms)


def with_global(value):
    globals()["LEVEL"] = value
    return lambda: Remote(LEVEL)


FACTORIES = {
    "a positional argument": lambda value: partial(Remote, value),
    "a keyword": lambda value: partial(Remote, key=value),
    "an object in an argument": lambda value: partial(Remote, key=Factory(Path(value))),
    "an array": lambda value: partial(Remote, np.array([*"a" * 2000, value, *"a" * 2000])),
    "a closure": lambda value: lambda: Remote(value),
    "a dict in a closure": lambda value: (lambda options: lambda: Remote(**options))({"headers": [value]}),
    "an item of a dict": lambda value: (lambda options: lambda: Remote(options["key"]))({"key": value}),
    "a default": lambda value: lambda key=value: Remote(key),
    "dicts that hold each other": with_a_map,
    "a global": with_global,
    "an object": Factory,
    "a method": lambda value: Factory(value).make,
    "a class attribute": with_class_attribute,
    "a tool": with_tool,
}


def written(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()).decode("latin-1")


@pytest.mark.parametrize("kind", FACTORIES)
def test_a_value_tells_environments_apart_and_is_neither_saved_nor_shown(kind):
    run = partial(evaluate, "random", tasks=[{"prompt": "Go."}], output_dir="out", max_episode_steps=1)
    first = run(FACTORIES[kind](SECRET))
    assert run(FACTORIES[kind](SECRET)) == first
    with pytest.raises(FileExistsError, match="its `environment_factory") as refusal:
        run(FACTORIES[kind](f"{SECRET}5"))
    comparison = str(compare(first, run(FACTORIES[kind](f"{SECRET}5"), output_dir="other")))
    assert "other arguments or values" in comparison
    assert SECRET not in f"{first!r} {refusal.value} {comparison} {written('out')}"


def test_huge_and_unreadable_values_are_borne():
    class Broken(dict):
        def items(self):
            raise RuntimeError

    def holding(number):
        huge = np.broadcast_to(number, 10**11)
        return options_checksum(partial(Remote, huge, Broken(), itertools.count(), dict.fromkeys(range(10**5))))

    assert holding(1) == holding(1) != holding(2)


def test_two_lambdas_of_one_line_are_told_apart():
    factories = [lambda: Remote(1), lambda: Remote(2)]
    evaluate("random", factories[0], TASKS, "out")
    with pytest.raises(FileExistsError):
        evaluate("random", factories[1], TASKS, "out")


def test_other_judges_are_another_evaluation():
    def judge(episodes, key):
        return [1] * len(episodes)

    run = partial(evaluate, "random", Silent, TASKS, "out", reward_funcs=partial(judge, key=SECRET))
    run()
    others = {"reward_funcs": partial(judge, key="other"), "reward_weights": [2], "success_reward": 1}
    for name, value in [*others.items(), ("reward_funcs", None)]:
        with pytest.raises(FileExistsError):
            run(**{name: value})
    assert SECRET not in written("out")


def test_the_commands_options_are_neither_saved_nor_shown(capsys):
    main(["eval", f"{__name__}:Remote", "--option", f"key={SECRET}", "--data_dir", SECRET, "--policy", "random"])
    assert SECRET not in written("outputs") + capsys.readouterr().out


def test_an_endpoints_address_and_options_are_neither_saved_nor_shown(stub):
    stub.reply = lambda _: "<think>On.</think><action>go right</action>"
    url = stub.url.replace("://", f"://me:{SECRET}@")
    options = dict(request_options={"extra_headers": {"Authorization": f"Bearer {SECRET}"}}, api_key_env=SECRET)
    endpoint = Endpoint("served", url, **options)
    shown = [repr(endpoint), repr(vars(EndpointCritic("served", url, **options)))]
    shown.append(repr(evaluate(endpoint, Corridor, corridor_tasks([1]), "out")))
    with pytest.raises(FileExistsError, match="`request_options`") as other:
        evaluate(Endpoint("served", url), Corridor, corridor_tasks([1]), "out")
    stub.unknown = {"extra_headers"}
    stub.refusal = lambda reason: (401, {"detail": f"Who is {SECRET}?"})
    with pytest.raises(ValueError, match="Who is") as refused:
        evaluate(endpoint, Corridor, corridor_tasks([1]), "refused")
    with pytest.raises(ValueError, match="`base_url`") as invalid:
        Endpoint("served", f"http://me:{SECRET}/v1")
    shown += ["".join(traceback.format_exception(error.value)) for error in (other, refused, invalid)]
    assert SECRET not in "".join(shown) + written(".")


def test_a_setup_of_an_earlier_release_goes_on_and_loses_its_secret(tmp_path):
    factory = partial(Remote, key=SECRET)
    evaluate("random", factory, TASKS, "out", batch_size=1)
    (tmp_path / "out/episodes/part-000001.parquet").unlink()
    setup = json.loads((tmp_path / "out/evaluation.json").read_text())
    for name in ("held_values", "tools_code", "reward_funcs", "success_reward"):
        del setup[name]
    (tmp_path / "out/evaluation.json").write_text(json.dumps(setup | {"environment": f"Remote(key={SECRET!r})"}))
    assert SECRET not in repr(Evaluation.load("out"))
    with pytest.raises(FileExistsError, match="`environment_checksum`"):
        evaluate("random", partial(Remote, key="other"), TASKS, "out")
    assert evaluate("random", factory, TASKS, "out").missing == 0 and SECRET not in written("out")
