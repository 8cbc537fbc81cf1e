import gc
import gzip
import json
import random
import re
import sys
import zipfile
from dataclasses import replace

import psutil
import pytest

from tests.conftest import needs
from trl_agents.cli import main
from trl_agents.envs import ALFWorld, check_environment
from trl_agents.envs.alfworld import fast_engine, translation
from trl_agents.envs.alfworld.demo_games import DemoGames
from trl_agents.envs.alfworld.engine import StockEngine
from trl_agents.envs.alfworld.fast_engine import FastEngine
from trl_agents.envs.alfworld.games import TASK_TYPES

needs("fast_downward")

ONE_OF_EACH_TYPE = DemoGames().task_ids("valid_seen")[::4]
SIMPLE = ONE_OF_EACH_TYPE[0]


def old_wording(game):
    grammar = game.grammar.replace("move {o} to {r}", "put {o} in/on {r}").replace("at {r.name}.", "at {lend.name}.")
    return replace(game, grammar=grammar)


def as_json(game, **changes):
    content = {"pddl_domain": game.domain, "grammar": game.grammar, "pddl_problem": game.problem, "solvable": True}
    return json.dumps(content | changes, indent=1)


def write_game(folder, task_id, game=None, encoding="utf-8", **changes):
    path = folder / "json_2.1.1" / task_id / "game.tw-pddl"
    path.parent.mkdir(parents=True)
    path.write_text(as_json(game or DemoGames().read(SIMPLE), **changes), encoding=encoding)
    return path


def assert_engines_agree(game, commands=(), random_steps=0):
    stock, fast, rng = StockEngine(with_facts=True), FastEngine(), random.Random(0)
    view = stock.start(game)
    assert fast.start(game) == view
    for command in [*commands, *[None] * random_steps]:
        # Mostly acts on the spot, which a uniform draw would seldom get to among all the places to go.
        acts = [c for c in view.commands if not c.startswith("go to")] if rng.random() < 0.6 else view.commands
        command = command or rng.choice([*acts, "fly away", " look "])
        view = stock.step(command)
        assert fast.step(command) == view
    assert set(fast.facts()) == set(stock.facts())
    stock.close()
    return view


def follow_expert(environment, state):
    commands = []
    while not state.terminated:
        assert state.expert_action in state.actions and len(commands) < 20
        commands.append(state.expert_action)
        state = environment.step(state.expert_action)
    assert (state.success, state.reward) == (True, 10)
    return commands


@pytest.mark.slow
@pytest.mark.parametrize("task_id", ONE_OF_EACH_TYPE)
def test_the_expert_wins_after_random_play_and_the_stock_engine_agrees(task_id):
    environment, rng, commands = ALFWorld.demo().with_expert()(), random.Random(0), []
    state = environment.reset(task_id=task_id)
    while len(commands) < 25 and not state.terminated:
        commands.append(rng.choice(state.actions))
        state = environment.step(commands[-1])
    commands += follow_expert(environment, state)
    assert assert_engines_agree(DemoGames().read(task_id), commands).won


def test_the_engines_agree_in_the_old_wording():
    assert_engines_agree(old_wording(DemoGames().read(SIMPLE)), random_steps=80)


def test_the_engines_agree_where_one_command_has_two_meanings():
    game = old_wording(DemoGames().read(SIMPLE))
    shelf_twice = "(:init " + " ".join(f"(receptacleAtLocation Shelf_bar_Shelf loc_bar_{i})" for i in (0, 5))
    game = replace(game, problem=game.problem.replace("(:init", shelf_twice))
    assert_engines_agree(game, ["go to shelf 1", "look", "go to fridge 1", "go to shelf 1"], random_steps=60)


def test_a_command_whose_text_depends_on_the_state_is_not_remembered():
    game = DemoGames().read(SIMPLE)
    game = replace(
        game, grammar=game.grammar.replace('"inventory";', '"check [{o.name | holds(a:agent, o:object)}]";')
    )
    environment = ALFWorld.demo().with_expert()()
    solution = follow_expert(environment, environment.reset(task_id=SIMPLE))
    taking = next(i for i, command in enumerate(solution) if command.startswith("take"))
    assert "check nothing" not in assert_engines_agree(game, solution[: taking + 1]).commands


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "row"), [("alfworld", 0), ("alfworld", 16), ("alfworld", 29), ("alfworld_2021", 11)]
)
def test_the_engines_agree_on_real_games(reference_data, folder, row):
    suite = ALFWorld(reference_data / folder)
    task_id = suite.tasks("valid_seen")["task_id"][row]
    game, environment = suite.games.read(task_id), suite.with_expert()()
    walkthrough = game.walkthrough or follow_expert(environment, environment.reset(task_id=task_id))
    assert assert_engines_agree(game, walkthrough).won
    assert_engines_agree(game, random_steps=30)


def test_the_real_games_are_listed_with_their_type_and_wording(reference_data):
    tasks = ALFWorld(reference_data / "alfworld").tasks("train")
    assert sorted(tasks["task_type"]) == sorted(TASK_TYPES * 10) and set(tasks["wording"]) == {"move"}
    assert set(ALFWorld(reference_data / "alfworld_2021/json_2.1.1").tasks("test")["wording"]) == {"put"}


def test_episodes_of_one_game_do_not_disturb_each_other():
    suite = ALFWorld.demo()
    one, other, argv = suite(), suite(), list(sys.argv)
    first = one.reset(task_id=SIMPLE)
    other.reset(task_id=SIMPLE)
    for command in ("go to fridge 1", "open fridge 1"):
        one.step(command)
    assert other.step("go to fridge 1").observation.endswith("The fridge 1 is closed.")
    assert one.reset(task_id=SIMPLE) == first and sys.argv == argv
    assert first.observation.endswith(f"Your task is to: {first.goal}") and first.goal.startswith("put a ")
    assert "help" not in first.actions and first.expert_action is first.privileged is None
    assert check_environment(suite, suite.tasks("train"), max_tasks=1).ok


def test_playing_many_games_keeps_no_more_than_a_few():
    suite, process, counts = ALFWorld.demo(), psutil.Process(), []
    environment, tasks = suite(), suite.tasks("train")["task_id"]
    for _ in range(3):
        # More games than are cached, so that each is loaded anew.
        for task_id in tasks[:20]:
            environment.step(environment.reset(task_id=task_id).actions[0])
        gc.collect()
        counts.append((len(gc.get_objects()), process.num_fds()))
    assert counts[2][0] - counts[1][0] < 100 and counts[2][1] == counts[0][1]


def test_an_unknown_textworld_gets_the_stock_engine_and_a_notice(monkeypatch, caplog):
    fast = ALFWorld.demo().with_expert()
    monkeypatch.setitem(fast_engine.KNOWN_VERSIONS, "textworld", ("0.1",))
    stock = ALFWorld.demo().with_expert()
    assert (fast.engine, stock.engine) == ("fast", "stock") and "not been checked against textworld 1." in caplog.text
    expected = fast().reset(task_id=SIMPLE)
    monkeypatch.delattr(fast_engine, "_compile")
    assert stock().reset(task_id=SIMPLE) == expected


def test_the_official_filter_applies_below_the_data_folder_only(tmp_path, monkeypatch, caplog):
    folder = tmp_path / "removable"
    kept = [f"train/{kind}-Mug-None-Shelf-1/trial_1" for kind in ("look_at_obj_in_light", "pick_two_obj_and_place")]
    write_game(folder, kept[1], old_wording(DemoGames().read(SIMPLE)), encoding="utf-16")
    write_game(folder, kept[0], encoding="utf-8-sig", solvable="True")
    write_game(folder, "train/pick_and_place_with_movable_recep-Mug-Box-Shelf-1/trial_1")
    write_game(folder, "train/pick_and_place_simple-AppleSliced-None-Shelf-1/trial_1")
    write_game(folder, "train/pick_and_place_simple-Mug-None-Shelf-1/trial_1", solvable=False)
    write_game(folder, "train/pick_and_place_simple-Mug-None-Shelf-1/trial_2", solvable=None)
    monkeypatch.setenv("ALFWORLD_DATA", str(folder))
    tasks = ALFWorld().tasks("train")
    assert (tasks["task_id"], tasks["wording"]) == (kept, ["move", "put"]) and "mixes games" in caplog.text
    assert ALFWorld().tasks("train", "pick_two_obj_and_place")["task_id"] == kept[1:]
    assert ALFWorld()().reset(**tasks[0]).goal


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="trl-agents data alfworld --data_dir"):
        ALFWorld(tmp_path)
    path = write_game(tmp_path, SIMPLE)
    with pytest.raises(FileNotFoundError, match="train holds no games"):
        ALFWorld(tmp_path).tasks("train")
    path.write_text(path.read_text()[:999])
    with pytest.raises(ValueError, match=r"trial_0/game\.tw-pddl is not valid JSON"):
        ALFWorld(tmp_path).tasks("valid_seen")
    path.write_text("[]")
    with pytest.raises(ValueError, match="no text in `pddl_domain`"):
        ALFWorld(tmp_path).tasks("valid_seen")


def test_a_game_that_cannot_be_won_says_so():
    game = DemoGames().read(SIMPLE)
    with pytest.raises(ValueError, match="can never be met"):
        FastEngine().start(replace(game, problem=game.problem.replace("(pickupable", "(moveable")))


@pytest.fixture
def archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "games.zip", "w") as zipped:
        for task_id in ONE_OF_EACH_TYPE:
            zipped.writestr(f"json_2.1.1/{task_id}/game.tw-pddl", as_json(DemoGames().read(task_id)))
        zipped.writestr("json_2.1.1/train/../../game.tw-pddl", "{}")
    return tmp_path / "games.zip"


def test_the_data_command_fetches_what_is_missing_and_replaces_nothing(tmp_path, archive, file_server, capsys):
    folder = tmp_path / "data"
    own = write_game(folder, SIMPLE, old_wording(DemoGames().read(SIMPLE)))
    main(["data", "alfworld", "--data_dir", str(folder), "--source", f"{file_server(tmp_path)}/games.zip"])
    output = capsys.readouterr().out
    assert "5 new games" in output and "valid_seen: 6 games (the official set has about 140)" in output
    assert "in/on" in own.read_text() and len([path for path in folder.rglob("*") if path.is_file()]) == 6

    own.write_text("{")
    with pytest.raises(SystemExit, match="not valid JSON"):
        main(["data", "alfworld", "--data_dir", str(folder), "--check"])


@pytest.mark.parametrize(("name", "message"), [("games.zip", "is damaged"), ("absent.zip", "404")])
def test_a_failed_download_leaves_no_games(tmp_path, archive, file_server, name, message):
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(SystemExit, match=message):
        main(["data", "alfworld", "--data_dir", str(tmp_path / "data"), "--source", f"{file_server(tmp_path)}/{name}"])
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file()]


@pytest.mark.parametrize("task_id", ONE_OF_EACH_TYPE)
def test_the_searching_expert_wins_after_random_play(task_id):
    environment, rng = ALFWorld.demo(expert="searching").with_expert()(), random.Random(1)
    state = environment.reset(task_id=task_id)
    for _ in range(10):
        state = state if state.terminated else environment.step(rng.choice(state.actions))
    follow_expert(environment, state)


def test_the_searching_expert_does_not_know_where_things_are(tmp_path):
    game, first_moves = DemoGames().read(SIMPLE), {"knowing": set(), "searching": set()}
    for place in ("Fridge", "Microwave"):
        problem = re.sub(r"(\(inReceptacle (?!Desk)\w+) \w+\)", rf"\1 {place}_bar_{place})", game.problem)
        write_game(tmp_path / place, SIMPLE, replace(game, problem=problem))
        for expert, moves in first_moves.items():
            moves.add(ALFWorld(tmp_path / place, expert=expert).with_expert()().reset(SIMPLE).expert_action)
    assert [len(moves) for moves in first_moves.values()] == [2, 1]


def test_compiled_games_are_kept_as_data_by_their_content_and_the_version(tmp_path, monkeypatch):
    game, cache = DemoGames().read(SIMPLE), tmp_path / "cache"
    expected = FastEngine().start(game)

    def start(game):
        fast_engine._compiler.cache_clear()
        return FastEngine(cache).start(game)

    assert start(game) == expected
    (path,) = cache.glob("*/*")
    assert "begin_operator" in json.loads(gzip.decompress(path.read_bytes()))["sas"]
    with monkeypatch.context() as patch:
        patch.setattr(translation, "translate", None)
        assert start(game) == expected
    for damage in (path.read_bytes()[:99], gzip.compress(b"[]"), b""):
        path.write_bytes(damage)
        assert start(game) == expected and path.stat().st_size > 99
    start(DemoGames().read(ONE_OF_EACH_TYPE[1]))
    monkeypatch.setattr(translation, "_versions", lambda: "next")
    start(game)
    assert len(list(cache.glob("*/*"))) == 3


def test_games_play_where_the_cache_cannot_be_written(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert FastEngine(tmp_path / "file/cache").start(DemoGames().read(SIMPLE)).commands
    assert "Compiled games cannot be kept" in caplog.text
