"""`trl-agents demo`: SHADOW teaches a small model to walk to an object, in minutes on a CPU."""

import argparse
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train a small model on BabyAI, in minutes on a CPU")
    parser.add_argument("--output_dir", help="for the model, rollouts and results.json (default: a new outputs/demo*)")
    parser.add_argument("--seed", type=int, default=0, help="the seed for the task order and for sampling actions")
    parser.add_argument("--model_name_or_path", default=MODEL, help="the settings are tuned for %(default)s")
    parser.add_argument("--max_rollouts", type=int, default=30, help="stop here if the task is not learnt sooner")
    parser.add_argument("--eval_tasks", type=int, default=64, help="held-out tasks to measure success on")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    # These imports are slow, so they are deferred to keep `--help` fast.
    from trl_agents.cli.early_stop import StopAtSuccess
    from trl_agents.envs import BabyAI
    from trl_agents.recipes import take_tasks, train_and_report
    from trl_agents.report import view
    from trl_agents.trainers.run.files import starting_checkpoint, unused_folder
    from trl_agents.trainers.shadow_config import ShadowConfig
    from trl_agents.trainers.shadow_trainer import ShadowTrainer

    output_dir = options.output_dir or unused_folder("outputs/demo")
    # Check the output folder before the model is downloaded.
    starting_checkpoint(Path(output_dir), resume=False)
    babyai = BabyAI("GoToObj", actions="move", captions="terse")
    test_tasks = take_tasks(babyai.tasks("test"), options.eval_tasks)
    config = ShadowConfig(
        output_dir,
        seed=options.seed,
        max_rollouts=options.max_rollouts,
        action_mode="choose",
        max_episode_steps=16,
        history_length=0,
        # Episodes of one task visit the same few states, so a large group costs little more than a small one.
        tasks_per_rollout=4,
        num_generations=16,
        updates_per_rollout=4,
        # The untrained model has low entropy, and would hardly explore at temperature 1.
        temperature=2.0,
        entropy_coef=0.1,
        gamma=0.9,
        learning_rate=3e-5,
        lr_scheduler_type="constant",
        trainable_layers=8,
        per_device_train_batch_size=64,
        max_packed_tokens=768,
        logging_steps=1,
        save_strategy="no",
    )
    print(f"SHADOW trains {options.model_name_or_path} on BabyAI GoToObj, with at most 16 steps an episode.")
    trainer = ShadowTrainer(
        options.model_name_or_path,
        config,
        babyai.tasks("train"),
        environment_factory=babyai,
        callbacks=[StopAtSuccess(0.95, over_rollouts=3)],
    )
    train_and_report(trainer, test_tasks, started=start)
    if trainer.is_world_process_zero():
        page = Path(config.output_dir, "view.html")
        view(config.output_dir).save(page)
        print(f"Open {page} to see why each action got its credit.")
