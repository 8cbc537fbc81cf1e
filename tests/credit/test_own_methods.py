"""A user's credit method, in each place that takes one."""

import json
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset

from tests.credit.random_groups import random_group
from tests.credit.test_assign import credit
from tests.tiny import make_trainer, saved_rows, weight_change
from trl_agents import ShadowConfig, load_rollouts
from trl_agents.cli import main
from trl_agents.credit import Credit, assign_credit
from trl_agents.recipes import parse_recipe
from trl_agents.report import view
from trl_agents.storage.sources import stored_credit_settings

MODULE = """
def by_length(episodes, settings, scale=1.0):
    return [scale * e.task["length"] * e.success for e in episodes for _ in e.steps]
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_credit.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "own_credit:by_length"
    sys.modules.pop("own_credit", None)


def rewards(episodes, settings):
    return [settings.options.get("scale", 1) * step.reward for episode in episodes for step in episode.steps]


def test_a_list_is_the_step_term_and_options_reach_the_function():
    rows = random_group(3)
    assert credit(rows, method=rewards, scale=2) == pytest.approx([2 * row["reward"] for row in rows])
    assert any(row["reward"] for row in rows)


def test_a_function_trains_like_the_built_in_one_and_resumes_as_a_lambda(tmp_path):
    def mean_baseline(episodes, _):
        mean = np.mean([episode.total_reward for episode in episodes])
        term = [episode.total_reward - mean for episode in episodes for _ in episode.steps]
        return Credit([mean] * len(term), [0] * len(term), term, {"groups": 1})

    settings = dict(credit_method=lambda *given: mean_baseline(*given), save_strategy="steps")
    trainer = make_trainer(tmp_path / "own", **settings)
    expected = weight_change(make_trainer(tmp_path / "grpo", credit_method="grpo"))
    assert torch.equal(weight_change(trainer), expected) and expected.any()
    assert trainer.state.log_history[0]["credit/groups"] == 2
    assert json.loads(trainer.args.to_json_string())["credit_method"].endswith(":<lambda>")
    assert make_trainer(tmp_path / "own", max_rollouts=2, **settings).train(True).global_step == 8


def test_a_reference_works_in_flags_and_yaml(own_module, tmp_path):
    (tmp_path / "run.yaml").write_text(f"credit_method: {own_module}\ncredit_options:\n  scale: 3\n")
    preset = {"output_dir": "out"}
    for flags in (["--config", "run.yaml"], ["--credit_method", own_module, "--credit_options", '{"scale": 3}']):
        (config,) = parse_recipe([ShadowConfig], preset, preset, flags)
        assert (config.credit_method, config.credit_settings().options) == (own_module, {"scale": 3})


def test_a_stored_run_is_shown_without_its_code_and_computed_only_on_request(own_module, tmp_path):
    make_trainer(tmp_path / "run", credit_method=own_module, credit_options={"scale": 3}, num_generations=8).train()
    trained_on = saved_rows(tmp_path / "run")["advantage"]
    assert max(trained_on) >= 3
    main(["credit", "run", "--output", "again.parquet", "--method", f"{tmp_path}/own_credit.py:by_length"])
    assert load_rollouts("again.parquet")["advantage"] == trained_on
    assert '"storedDiffers":true' in view("run", method=own_module, scale=1).html

    (tmp_path / "own_credit.py").write_text("raise SystemExit('imported')")
    del sys.modules["own_credit"]
    page = view("run").html
    assert '"label":"by_length"' in page and '"storedDiffers":true' not in page
    with pytest.raises(SystemExit, match="code that a file names is never run"):
        main(["credit", "run", "--output", "other.parquet"])
    main(["credit", "run", "--output", "other.parquet", "--method", "hgpo"])
    assert load_rollouts("other.parquet")["advantage"] == assign_credit(load_rollouts("run"), "hgpo")["advantage"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda steps: [0.0], r"returned 1 advantages for group 'g', which has \d+ steps"),
        (lambda steps: None, "returned the advantages None for group 'g'"),
        (lambda steps: [[0.0], [0.0, 1.0]], "Return a flat list"),
        (lambda steps: [np.nan] * steps, "returned nan for step 0 of episode 0 in group 'g'"),
        (lambda steps: Credit([0] * steps, [0] * steps, 1.0), "the `episode_advantage` 1.0"),
        (lambda steps: Credit(*[[0] * steps] * 3, {"a": "b"}), "`counts`"),
        (lambda steps: 1 / 0, "raised ZeroDivisionError on group 'g'"),
    ],
)
def test_a_wrong_result_names_the_function_and_the_group(result, message):
    def mine(episodes, settings):
        return result(sum(len(episode.steps) for episode in episodes))

    with pytest.raises(ValueError, match=f":mine .*{message}"):
        assign_credit(Dataset.from_list(random_group(0, group="g")), mine)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(gama=0.9), "Did you mean `gamma`"),
        (dict(method="hgpo", window=1), "Its options are: history_window, weight_exponent"),
        (dict(method=lambda episodes: []), r"It is given \(episodes, settings\)"),
        (dict(method=lambda episodes, settings, gamma=1: []), "Read `settings.gamma`"),
        (dict(method=rewards, scale=object()), "stored as JSON"),
        (dict(method="json:nothing"), "json defines no 'nothing'"),
    ],
)
def test_a_method_that_cannot_be_called_is_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        assign_credit([], **settings)


def keyed(episodes, settings, api_key="", scale=1):
    return [scale * len(api_key) for episode in episodes for _ in episode.steps]


def test_an_option_that_is_no_number_is_not_stored_and_must_be_given_again(tmp_path):
    options = {"api_key": "sk-MADE-UP", "scale": 2}
    make_trainer(tmp_path, credit_method=keyed, credit_options=options).train()
    assert b"sk-MADE-UP" not in next(tmp_path.glob("rollouts/*")).read_bytes()
    assert "MADE-UP" not in json.dumps(stored_credit_settings(tmp_path))
    with pytest.raises(ValueError, match="with the options api_key"):
        view(tmp_path, method=keyed)
    page = view(tmp_path, method=keyed, api_key="sk-MADE-UP").html
    assert "MADE-UP" not in page and '"storedDiffers":false' in page and '"storedDiffers":true' not in page
