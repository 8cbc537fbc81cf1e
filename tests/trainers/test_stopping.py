"""Runs that are interrupted, run out of disk, or meet another run in their folder."""

import multiprocessing
import resource
import signal
import time
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from peft import LoraConfig

from tests.tiny import make_quick_trainer, make_ricol_trainer, make_trainer, patchy_critic, saved_rows, weights
from tests.vllm_stand_in import served_trainer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent
from trl_agents.envs import BabyAI
from trl_agents.recipes import short_errors

SETTINGS = dict(learning_rate=1e-3, max_rollouts=3, entropy_coef=0.1)
SAVING = SETTINGS | dict(save_strategy="steps", save_steps=4, save_total_limit=1, lr_scheduler_type="constant")
ENDINGS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit}

pytestmark = pytest.mark.usefixtures("usual_handlers")


def build(folder, kind):
    if kind == "ricol":
        return make_ricol_trainer(folder, patchy_critic, learning_rate=1e-3, max_rollouts=3)
    if kind == "saving":
        return make_trainer(folder, **SAVING)
    if kind == "vllm":
        return served_trainer(folder, max_rollouts=3, entropy_coef=0.1, updates_per_rollout=4)
    evaluating = dict(eval_strategy="steps", eval_steps=5) if kind == "eval" else {}
    return make_quick_trainer(folder, **SETTINGS, **evaluating)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """What a run of each kind ends with when nothing stops it."""

    @cache
    def run(kind):
        (trainer := build(folder := tmp_path_factory.mktemp(kind), kind)).train()
        return weights(trainer.model), evaluations(trainer), saved_rows(folder).to_dict()

    return run


def assert_ends_like(trainer, folder, expected):
    assert torch.equal(weights(trainer.model), expected[0])
    assert (evaluations(trainer), saved_rows(folder).to_dict()) == expected[1:]


def evaluations(trainer):
    return [(line["step"], line["eval_score"]) for line in trainer.state.log_history if "eval_score" in line]


@contextmanager
def signalled(trainer, place, step, *numbers):
    """Send signals once, from within `place`, when so many steps are done."""
    owner, remaining = Corridor if place == "step" else trainer.objectives[0], list(numbers)
    original = getattr(owner, place)

    def patched(*args):
        while remaining and trainer.state.global_step == step:
            signal.raise_signal(remaining.pop())
        return original(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, place, patched)
        yield


@pytest.mark.parametrize(
    ("kind", "place", "step", "saved", "number"),
    [
        ("shadow", "step", 4, 4, signal.SIGINT),
        ("shadow", "loss", 5, 6, signal.SIGTERM),
        ("shadow", "loss", 11, 12, signal.SIGINT),
        ("shadow", "step", 0, None, signal.SIGTERM),
        ("eval", "step", 8, 8, signal.SIGTERM),
        ("eval", "loss", 5, 6, signal.SIGTERM),
        ("eval", "step", 12, 12, signal.SIGTERM),
        ("ricol", "critic", 4, 4, signal.SIGTERM),
        ("vllm", "step", 4, 4, signal.SIGINT),
    ],
)
def test_an_interrupted_run_is_resumed_and_ends_like_an_unbroken_one(
    tmp_path, unbroken, kind, place, step, saved, number
):
    trainer = build(tmp_path / "broken", kind)
    with signalled(trainer, place, step, number), pytest.raises(ENDINGS[number]):
        trainer.train()
    assert [path.name for path in tmp_path.glob("broken/checkpoint-*")] == [f"checkpoint-{saved}"] * bool(saved)

    # In a notebook, the same trainer goes on.
    resumed = trainer if number == signal.SIGINT else build(tmp_path / "broken", kind)
    resumed.train(resume_from_checkpoint=True)
    assert_ends_like(resumed, tmp_path / "broken", unbroken(kind))


@pytest.mark.parametrize(("number", "code", "checkpoints"), [(signal.SIGINT, 130, 0), (signal.SIGTERM, 143, 1)])
def test_only_a_second_ctrl_c_does_without_the_checkpoint(tmp_path, number, code, checkpoints):
    trainer = build(tmp_path, "shadow")
    with signalled(trainer, "loss", 1, number, number), pytest.raises(SystemExit) as end, short_errors():
        trainer.train()
    assert (end.value.code, len(list(tmp_path.glob("checkpoint-*")))) == (code, checkpoints)


def test_a_schedulers_own_handler_runs_once_the_checkpoint_is_there(tmp_path):
    trainer, seen = build(tmp_path, "shadow"), []
    signal.signal(signal.SIGTERM, lambda *_: seen.extend(tmp_path.glob("checkpoint-*/trainer_state.json")))
    with signalled(trainer, "step", 4, signal.SIGTERM), pytest.raises(SystemExit):
        trainer.train()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("room", "unwritten"), [(3_000, "rollout-000001.parquet"), (50_000, "checkpoint-8"), (200_000, "checkpoint-8")]
)
def test_a_full_disk_is_named_and_the_run_is_resumed(tmp_path, unbroken, room, unwritten):
    """A limit on the size of files fails the real writes of the rollout, the weights and the optimizer's state."""
    make_trainer(tmp_path, **SAVING | {"max_rollouts": 1}).train()
    trainer, before = build(tmp_path, "saving"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(OSError, match=unwritten):
            trainer.train(resume_from_checkpoint=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    (resumed := build(tmp_path, "saving")).train(resume_from_checkpoint=True)
    assert_ends_like(resumed, tmp_path, unbroken("saving"))


def test_a_final_save_that_fails_is_not_taken_for_a_model(tmp_path):
    (trainer := make_trainer(tmp_path)).train()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        with pytest.raises(OSError, match="Could not write"):
            trainer.save_model()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    with pytest.raises(ValueError, match="not written to its end"):
        Agent.from_pretrained(tmp_path)
    trainer.save_model()
    assert torch.equal(weights(Agent.from_pretrained(tmp_path).model), weights(trainer.model))


def test_an_interrupted_evaluation_can_still_find_the_best_model(tmp_path):
    def best_is_last(folder):
        strategies = dict(eval_strategy="steps", save_strategy="steps", eval_steps=4, save_steps=4)
        trainer = make_quick_trainer(folder, load_best_model_at_end=True, **strategies, **SETTINGS)
        evaluate = trainer.evaluate
        trainer.evaluate = lambda **options: evaluate(**options) | {"eval_success_rate": trainer.state.global_step}
        return trainer

    (whole := best_is_last(tmp_path / "whole")).train()
    with (
        signalled(trainer := best_is_last(tmp_path / "broken"), "step", 12, signal.SIGTERM),
        pytest.raises(SystemExit),
    ):
        trainer.train()
    (resumed := best_is_last(tmp_path / "broken")).train(resume_from_checkpoint=True)
    assert resumed.state.best_global_step == 12 and torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("cause", ["critic", "evaluation", "metric"])
def test_an_error_between_updates_costs_no_training(tmp_path, cause):
    if cause == "critic":
        trainer = build(tmp_path, "ricol")
        trainer.critic = lambda requests: [None if trainer.state.global_step else "Hm."] * len(requests)
    else:
        options = {"eval_dataset": corridor_tasks().rename_column("length", "size")} if cause == "evaluation" else {}
        trainer = make_trainer(tmp_path, options, eval_strategy="steps", eval_steps=4, metric_for_best_model="x_score")
    with pytest.raises(
        (ValueError, RuntimeError), match=r"no usable feedback|environment failed|evaluation gave only"
    ):
        trainer.train()
    assert torch.equal(weights(Agent.from_pretrained(tmp_path / "checkpoint-4").model), weights(trainer.model))


def test_a_forked_child_is_ended_by_sigterm_as_usual(tmp_path, capfd):
    trainer, codes = make_quick_trainer(tmp_path), []
    prepare = trainer.objectives[0].prepare

    def with_a_child(*args):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        (child := context.Process(target=lambda: ready.set() or [time.sleep(0.05) for _ in range(200)])).start()
        ready.wait()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
        return prepare(*args)

    trainer.objectives[0].prepare = with_a_child
    trainer.train()
    assert codes == [-signal.SIGTERM] and "Stopping" not in capfd.readouterr().err


def test_two_runs_cannot_write_to_one_folder_at_once(tmp_path):
    first, second = build(tmp_path, "shadow"), build(tmp_path, "shadow")
    prepare = first.objectives[0].prepare

    def meanwhile(*args):
        with pytest.raises(FileExistsError, match="Another run is writing"):
            second.train(resume_from_checkpoint=True)
        return prepare(*args)

    first.objectives[0].prepare = meanwhile
    assert first.train().global_step == 12


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("seed", lambda folder: make_trainer(folder, seed=1)),
        ("credit_method", lambda folder: make_trainer(folder, credit_method="grpo")),
        ("action_mode", lambda folder: make_trainer(folder, action_mode="generate")),
        ("train_dataset", lambda folder: make_trainer(folder, {"train_dataset": corridor_tasks([1, 2, 4])})),
        ("weight_decay", lambda folder: make_trainer(folder, weight_decay=0.5)),
        ("peft_config", lambda folder: make_trainer(folder, {"peft_config": LoraConfig()})),
        ("environment", lambda folder: make_trainer(folder, {"environment_factory": BabyAI()})),
        ("method", lambda folder: make_ricol_trainer(folder, patchy_critic)),
    ],
)
def test_another_runs_checkpoint_is_not_resumed(tmp_path, name, other):
    make_trainer(tmp_path, save_strategy="steps").train()
    with pytest.raises(ValueError, match=f"`{name}` is .* so it is another run's"):
        other(tmp_path).train(resume_from_checkpoint=True)
