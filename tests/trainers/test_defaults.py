"""What a trainer chooses where the user has not, and what it leaves alone."""

import math
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from tests.tiny import PLAIN_SGD, make_trainer, saved_rows, tiny_model, tiny_tokenizer, weights
from tests.worlds import Abacus, Corridor, abacus_tasks, corridor_tasks
from trl_agents import ShadowConfig, ShadowTrainer, Situation, TimeStep
from trl_agents.envs import BabyAI
from trl_agents.episodes import Decision, Query, Response
from trl_agents.models.scoring import Scores
from trl_agents.objectives import policy_gradient
from trl_agents.objectives.policy_gradient import probability_shortfall
from trl_agents.pocket import pocket_model
from trl_agents.policy.chat import ChatFormat
from trl_agents.trainers import defaults


def bare(folder, options=None, **settings):
    config = ShadowConfig(str(folder), disable_tqdm=True, use_cpu=True, max_episode_steps=3, **settings)
    parts = dict(model=tiny_model(), processing_class=tiny_tokenizer(), environment_factory=Corridor)
    return ShadowTrainer(args=config, **parts | {"train_dataset": corridor_tasks()} | (options or {}))


def test_a_model_that_cannot_write_actions_chooses_them_and_explores(tmp_path, capsys):
    trainer = bare(tmp_path, max_rollouts=1, logging_steps=1)
    args = trainer.args
    assert (args.action_mode, args.history_length, args.use_adaptive_entropy) == ("choose", 8, True)
    assert f"temperature={args.temperature}" in capsys.readouterr().err and args.temperature > 5
    trainer.train()
    assert 0.7 * math.log(2) < trainer.state.log_history[0]["entropy"] < 0.9 * math.log(3)
    assert args.entropy_target < trainer.state.log_history[0]["entropy"]


def test_groups_are_large_where_a_task_has_few_paths(tmp_path):
    wide = {"environment_factory": BabyAI("GoToObj"), "train_dataset": BabyAI("GoToObj").tasks("train")}
    assert (bare(tmp_path).args.num_generations, bare(tmp_path, wide).args.num_generations) == (64, 16)


def test_few_tasks_still_get_enough_rollouts(tmp_path):
    assert bare(tmp_path).progress.plan.rollouts == 60
    assert bare(tmp_path, num_train_epochs=3, tasks_per_rollout=3).progress.plan.rollouts == 3


def test_given_values_stay_even_if_they_equal_the_plain_defaults(tmp_path):
    given = dict(action_mode="generate", temperature=1.0, learning_rate=1e-6, history_length=2, tasks_per_rollout=16)
    args = bare(tmp_path, **given).args
    assert {name: getattr(args, name) for name in given} == given
    assert (args.use_adaptive_entropy, args.entropy_coef, args.probability_floor) == (False, 0, 0)


@pytest.mark.parametrize("hint", [{"options": {"action_parser": lambda *_: "go"}}, {"max_completion_length": 512}])
def test_a_sign_that_replies_are_meant_to_be_written_is_heeded(tmp_path, hint):
    args = bare(tmp_path, **hint).args
    assert (args.action_mode, args.temperature, args.probability_floor) == ("generate", 1, 0)


def test_a_tool_class_gets_a_mode_in_which_its_tools_can_be_called(tmp_path):
    args = bare(tmp_path, {"environment_factory": Abacus, "train_dataset": abacus_tasks()}).args
    assert (args.action_mode, args.history) == ("tool", "transcript")


@pytest.mark.parametrize("recipe", ["webshop", "alfworld"])
def test_the_papers_presets_leave_nothing_to_choose(tmp_path, recipe):
    preset = runpy.run_path(str(Path(__file__).parents[2] / f"recipes/shadow_{recipe}.py"))["PAPER"]
    settings = {name: value for name, value in preset.items() if name in ShadowConfig.__dataclass_fields__}
    parts = dict(processing_class=tiny_tokenizer(), environment_factory=Corridor)
    args = ShadowTrainer(
        tiny_model(), ShadowConfig(**settings | {"output_dir": str(tmp_path)}), *[corridor_tasks()] * 2, **parts
    ).args
    assert (args.action_mode, args.temperature, args.history_length, args.learning_rate) == ("generate", 1, 2, 1e-6)
    assert (args.use_adaptive_entropy, args.entropy_coef, args.trainable_layers) == (False, 0.001, None)


def test_the_learning_rate_follows_the_size_and_what_is_trained(tmp_path):
    def rate(options=None, **settings):
        return make_trainer(tmp_path, options, **settings).args.learning_rate

    lora = {"peft_config": LoraConfig(task_type="CAUSAL_LM")}
    assert (rate(), rate(trainable_layers=1), rate(lora)) == (1e-3, 4e-3, 6e-3)
    with torch.device("meta"):
        large = tiny_model(hidden_size=4096, intermediate_size=11008, num_hidden_layers=12)
    assert (defaults.learning_rate(large, False), defaults.learning_rate(large, True)) == (1e-6, 1e-5)
    assert (defaults.layers_on_a_cpu(large), defaults.layers_on_a_cpu(tiny_model())) == (8, None)


def test_the_temperature_gives_the_wanted_entropy_and_never_sharpens():
    sure = [[0.0, -10.0], [0.0, -6.0, -30.0]]
    wanted = 0.8 * (math.log(2) + math.log(3)) / 2
    assert defaults.mean_entropy(sure, defaults.temperature(sure)) == pytest.approx(wanted, rel=0.03)
    assert defaults.temperature([[0.0, -0.1]]) == defaults.temperature([[0.0]]) == 1


@pytest.mark.parametrize(
    ("reply", "ended", "action", "usable"),
    [
        ("<think>Hm.</think><action>go</action>", False, "go", True),
        ("<think>Let me see what", False, "", True),
        ("<think>Let me see.", True, "", False),
        ("<think>a</think><action>your action</action>", False, "your action", False),
        ("I would go and then", False, "", False),
    ],
)
def test_a_model_that_is_still_thinking_counts_as_one_that_can_write(reply, ended, action, usable):
    chat = ChatFormat(tiny_tokenizer())
    draw = Response(Query((1,), (chat.encode_reply(reply)[: None if ended else -1],)), 0, ())
    decision = Decision(action, completion=reply, response=draw)
    assert defaults.can_write_actions([Situation("", "", ("go",))], [decision], chat) == usable


@pytest.mark.parametrize(("target", "weights_in_turn"), [(5.0, [0, 0.4, 0.5, 0.5]), (0.0, [0, 0, 0, 0])])
def test_the_controller_follows_trls_rule(tmp_path, target, weights_in_turn):
    control = dict(entropy_coef=0.3, entropy_coef_delta=0.1, entropy_coef_max=0.5, entropy_target=target)
    trainer = make_trainer(tmp_path, use_adaptive_entropy=True, probability_floor=0.0, **control, **PLAIN_SGD)
    trainer.train()
    lines = trainer.state.log_history[:4]
    assert [line["entropy_coef"] for line in lines] == pytest.approx(weights_in_turn)
    for line in lines:
        assert line["loss"] == pytest.approx(line["policy_loss"] - line["entropy_coef"] * line["entropy"], abs=2e-4)


def test_the_controllers_settings_need_the_controller(tmp_path):
    with pytest.raises(ValueError, match=r"`entropy_coef_delta` is set to 0\.1, but needs `use_adaptive_entropy"):
        ShadowConfig(str(tmp_path), temperature=2.0, entropy_coef_delta=0.1)


@pytest.mark.parametrize(
    ("probabilities", "shortfall"),
    [
        ([0.7, 0.3], 0),
        ([0.5, 0.49, 0.01], math.log(0.5 / 3 / 0.01) / 3),
        ([0.93] + [0.01] * 7, math.log(3.125) * 7 / 8),
    ],
)
def test_the_shortfall_counts_each_action_that_lies_below_its_floor(probabilities, shortfall):
    scores = Scores(2 * torch.tensor(probabilities).log()[:, None])
    assert float(probability_shortfall(scores, 2.0, 0.5)) == pytest.approx(shortfall, abs=1e-5)


@pytest.mark.parametrize("gap", [15.0, 500.0])
def test_the_floor_revives_an_action_that_has_died_out_beside_a_high_entropy(gap):
    logits = torch.tensor([[0.0], [0.0], [-gap]], requires_grad=True)
    probability_shortfall(Scores(logits), 1.0, 0.5).backward()
    assert logits.grad[:, 0].tolist() == pytest.approx([1 / 6, 1 / 6, -1 / 3], abs=1e-4)


class RichCorridor(Corridor):
    def step(self, action):
        after = super().step(action)
        return replace(after, reward=10 * after.reward)


def test_a_resumed_run_keeps_what_was_chosen_and_the_controllers_state(tmp_path):
    settings = dict(
        max_rollouts=3, tasks_per_rollout=2, save_steps=1, entropy_target=1.0, lr_scheduler_type="constant"
    )
    rich = {"environment_factory": RichCorridor}
    whole = bare(tmp_path / "whole", rich, **settings)
    whole.train()
    assert (whole.objectives[0].controller.limit, whole.args.entropy_coef_max) == (10, 1)
    bare(tmp_path / "parts", rich, **settings, max_steps=6).train()
    # A trial of other weights would choose another temperature.
    resumed = bare(tmp_path / "parts", rich | {"model": tiny_model(initializer_range=0.5)}, **settings)
    assert resumed.args.temperature != whole.args.temperature
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_resumed_run_takes_from_its_checkpoint_what_is_now_unset(tmp_path):
    given = dict(temperature=1.5, learning_rate=1e-6, history_length=3, tasks_per_rollout=2, num_generations=3)
    bare(tmp_path, action_mode="choose", gamma=0.5, max_rollouts=1, **given).train()
    for rollouts in (2, 3):
        trainer = bare(tmp_path, max_rollouts=rollouts)
        assert trainer.train(resume_from_checkpoint=True).global_step == 4 * rollouts
    assert {name: getattr(trainer.args, name) for name in given} == given
    assert (trainer.args.gamma, trainer.args.use_adaptive_entropy) == (0.5, False)


def test_a_run_with_an_optimizer_of_ones_own_is_resumed(tmp_path):
    def with_own_optimizer(rollouts):
        model = tiny_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        options = {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer))}
        return make_trainer(tmp_path, options, max_rollouts=rollouts, save_strategy="steps")

    first = with_own_optimizer(1)
    first.train()
    assert first.args.learning_rate == 1e-4
    assert with_own_optimizer(2).train(resume_from_checkpoint=True).global_step == 8


def test_a_saved_models_mode_is_kept_unless_there_is_a_sign_against_it(tmp_path):
    make_trainer(tmp_path / "first", prompt_style="brief").save_model()
    saved = {"model": tmp_path / "first"}
    args = bare(tmp_path / "a", saved).args
    assert (args.action_mode, args.history_length, args.prompt_style) == ("choose", 1, "brief")
    assert bare(tmp_path / "b", saved | {"action_parser": lambda *_: "go"}).args.action_mode == "generate"


def test_groups_that_all_fail_in_the_same_way_are_reported_at_once(tmp_path, caplog):
    make_trainer(tmp_path, temperature=1.0, max_rollouts=5, max_steps=1).train()
    assert "In 2 of a rollout's 2 groups, every episode took the same actions and none succeeded" in caplog.text
    assert "Raise `temperature` (1)" in caplog.text


def test_little_time_shrinks_only_the_sizes_that_are_unset(tmp_path):
    wide = {"environment_factory": BabyAI("GoToObj"), "train_dataset": BabyAI("GoToObj").tasks("train")}
    args = bare(tmp_path, wide, max_minutes=1e-4, num_generations=12).args
    assert (args.tasks_per_rollout, args.num_generations) == (4, 12)


class Oracle:
    endings = ("open", "knock")

    def reset(self, number):
        self.number = number
        return TimeStep("A door.", ["ask", "wait"])

    def step(self, action):
        if action in ("ask", "wait"):
            return TimeStep(f"It is {self.number}." if action == "ask" else "Nothing.", self.endings)
        won = action == ("open" if self.number % 2 else "knock")
        return TimeStep("Over.", terminated=True, reward=won, success=won)


def oracle(numbers=range(4)):
    return {"environment_factory": Oracle, "train_dataset": Dataset.from_dict({"number": list(numbers)})}


def test_default_exploration_has_a_bonus_for_looking_that_fades(tmp_path, monkeypatch):
    monkeypatch.setattr(policy_gradient, "_FADING_ROLLOUTS", 2)
    trainer = bare(tmp_path, oracle(), max_rollouts=3, tasks_per_rollout=4, num_generations=16)
    trainer.train()
    rows = saved_rows(tmp_path).to_pandas()
    sizes = rows.advantage.abs().groupby(rows.rollout).mean()
    bonus = rows.query("step == 0").groupby(["rollout", "action"]).information_bonus.mean().unstack()
    assert sizes.all() and ((bonus.ask - bonus.wait) / sizes).tolist() == pytest.approx([8, 4, 0], rel=0.05)


def test_a_large_model_or_one_that_reads_summaries_gets_a_smaller_bonus():
    assert defaults.information_bonus(torch.nn.Linear(135_000, 1000, device="meta")) == 8
    assert defaults.information_bonus(torch.nn.Linear(500_000, 1000, device="meta")) == 1.5
    assert defaults.information_bonus(torch.nn.Linear(10, 10), reads_summaries=True) == 1.5


def test_the_bonus_teaches_a_model_to_look_before_it_can_use_the_answer(tmp_path):
    def asked_in_the_end(**settings):
        # The numbers are not among its words.
        model, tokenizer = pocket_model(["ask", "wait", "open", "knock"])
        folder = tmp_path / str(len(settings))
        parts = oracle() | {"model": model, "processing_class": tokenizer}
        settings |= dict(action_mode="choose", max_rollouts=4, tasks_per_rollout=4, num_generations=16)
        bare(folder, parts, **settings).train()
        return (saved_rows(folder).to_pandas().query("step == 0 and rollout == 3").action == "ask").mean()

    assert asked_in_the_end() > max(asked_in_the_end(information_bonus=0), 0.5) + 0.15


def test_exploration_by_hand_has_no_bonus(tmp_path):
    assert bare(tmp_path, oracle(), temperature=2.0).args.information_bonus == 0


def test_a_trained_agent_that_takes_the_same_actions_in_every_task_is_reported(tmp_path, caplog):
    class OneWay(Oracle):
        endings = ("open",)

        def reset(self, number):
            return replace(super().reset(number), actions=["wait"])

    trainer = bare(tmp_path, oracle() | {"environment_factory": OneWay}, max_rollouts=1, num_generations=2)
    mixed, odd = (oracle(numbers)["train_dataset"] for numbers in (range(10, 18), range(11, 27, 2)))
    trainer.evaluate(mixed)
    trainer.train()
    trainer.evaluate(odd)
    assert "evaluated episodes took" not in caplog.text
    trainer.evaluate(mixed)
    assert "8 of 8 evaluated episodes took the same actions, whatever their task: ['wait', 'open']" in caplog.text
