import shutil

import pytest

from tests.conftest import needs
from tests.tiny import make_ricol_trainer, saved_rows
from trl_agents.envs import TextWorld, check_environment
from trl_agents.reflection import ScriptedCritic

needs("textworld")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("textworld")


@pytest.fixture(scope="module")
def suite(cache):
    suite = TextWorld(rooms=2, objects=4, quest_length=2, cache_dir=cache)
    suite().reset(**suite.tasks("train")[0])
    return suite


@pytest.fixture
def own_games(suite, cache, tmp_path):
    for name in ("train/first", "test/deep/second"):
        (tmp_path / name).parent.mkdir(parents=True)
        for suffix in (".z8", ".json"):
            shutil.copy(next(cache.rglob(f"1{suffix}")), tmp_path / f"{name}{suffix}")
    return tmp_path


def test_no_seed_is_in_two_splits(suite):
    seeds = [seed for split in ("train", "validation", "test") for seed in suite.tasks(split)["seed"]]
    assert len(seeds) == len(set(seeds)) == 1200


def test_the_expert_wins_after_a_detour(suite):
    environment = suite.with_expert()()
    state = environment.reset(**suite.tasks("train")[0])
    assert state.goal and state.expert_action in state.privileged
    state = environment.step(
        next(a for a in state.actions if a != state.expert_action and a.startswith(("take", "go", "drop")))
    )
    for _ in range(4):
        state = state if state.terminated else environment.step(state.expert_action)
    assert (state.success, state.reward, state.score) == (True, 10, 1)


def test_observations_have_no_count_of_moves(suite):
    environment, task = suite(), suite.tasks("train")[0]
    first = environment.reset(**task)
    assert first.observation == environment.step("look").observation == environment.step("look").observation
    assert first.expert_action is None and check_environment(suite, [task], episodes_per_task=3).ok


def test_commands_to_the_interpreter_are_refused(suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = suite()
    first = environment.reset(**suite.tasks("train")[0])
    for command in ("save", "look. script", "quit", "restart"):
        state = environment.step(command)
        assert (state.observation, state.actions, state.terminated) == ("You can't do that.", first.actions, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_ricol_trains_on_a_folder_of_games_in_workers(own_games, tmp_path):
    suite = TextWorld(own_games)
    assert suite.tasks("test")["task_id"] == ["test/deep/second"]
    options = dict(environment_factory=suite, train_dataset=suite.tasks("train"), eval_dataset=None)
    make_ricol_trainer(tmp_path / "out", ScriptedCritic(), options, max_episode_steps=2).train()
    assert all(row["expert_action"] in row["feedback"] for row in saved_rows(tmp_path / "out"))


def test_damaged_games_are_named(own_games):
    story = own_games / "train/first.z8"
    story.write_bytes(story.read_bytes()[:100_000])
    with pytest.raises(ValueError, match=r"first\.z8 is cut short"):
        TextWorld(own_games)
    (own_games / "test/deep/second.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"second\.json is missing"):
        TextWorld(own_games)
    with pytest.raises(ValueError, match="`rooms` is for generated games"):
        TextWorld(own_games, rooms=2)
