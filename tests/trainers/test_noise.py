"""A trainer on an environment whose observations have noise."""

import random
from dataclasses import replace

import pytest

from tests.tiny import make_quick_trainer
from tests.worlds import Corridor
from trl_agents import load_rollouts
from trl_agents.credit import assign_credit
from trl_agents.report import view


def without_the_id(observation):
    return observation.partition(" [")[0]


def noisy_trainer(folder, parts=None, **settings):
    """The policy does not see the noise, so that all of these play the same episodes."""
    rng = random.Random(0)

    class Traced(Corridor):
        def _look(self, **outcome):
            clean = super()._look(**outcome)
            return replace(clean, observation=f"{clean.observation} [trace {rng.getrandbits(48):x}]")

    own = {"environment_factory": Traced, "prompt_builder": lambda situation: without_the_id(situation.observation)}
    return make_quick_trainer(folder, own | (parts or {}), num_generations=8, **{"max_rollouts": 2} | settings)


def test_noise_is_seen_said_and_left_out_as_a_key_would(tmp_path, capsys):
    keyed = noisy_trainer(tmp_path / "keyed", {"state_key": without_the_id})
    exact = noisy_trainer(tmp_path / "exact", state_matching="exact")
    for trainer in (keyed, exact):
        trainer.train()
        assert trainer.args.state_matching == "exact" and "state_matching" not in capsys.readouterr().err
    learnt = noisy_trainer(tmp_path / "learnt")
    learnt.train()
    assert learnt.args.state_matching == "learned" and capsys.readouterr().err.count("state_matching='learned'") == 1

    rates = [one.state.log_history[0]["credit/step_credit_rate"] for one in (exact, keyed, learnt)]
    assert rates[0] == 0 and rates[1] == rates[2] > 0.5
    rows = load_rollouts(tmp_path / "learnt")
    assert rows["advantage"][:] == load_rollouts(tmp_path / "keyed")["advantage"][:]
    assert rows["advantage"][:] == assign_credit(rows, state_matching="learned")["advantage"][:]
    assert '"storedDiffers":true' not in view(tmp_path / "learnt").html


def test_a_resumed_run_keeps_learnt_matching(tmp_path, capsys):
    noisy_trainer(tmp_path, max_rollouts=1, save_strategy="steps").train()
    capsys.readouterr()
    resumed = noisy_trainer(tmp_path)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.args.state_matching == "learned" and "state_matching" not in capsys.readouterr().err


@pytest.mark.parametrize(("state_key", "message"), [("room", "is a str. Pass a function"), (len, "returned a int")])
def test_a_state_key_that_is_no_function_to_text_is_refused(tmp_path, state_key, message):
    with pytest.raises((TypeError, ValueError), match=f"`state_key` {message}"):
        noisy_trainer(tmp_path, {"state_key": state_key}).train()
