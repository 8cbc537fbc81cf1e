"""The trainers as they are, beside the same trainers with TRL's scoring and transformers' `generate`."""

import random
import runpy
import tempfile
import time
from dataclasses import fields
from pathlib import Path

import torch
from transformers import PrinterCallback

from benchmarks.baseline import any_action, use_baseline, use_reply_lengths
from benchmarks.speed.measuring import measured
from trl_agents import RICOLTrainer, ShadowTrainer
from trl_agents.envs import ALFWorld, BabyAI
from trl_agents.episodes import Query, Response
from trl_agents.models.prefix_tree import padded_size
from trl_agents.models.sampling import ReplyLimits
from trl_agents.objectives import Sample
from trl_agents.objectives.batching import cut_into_updates
from trl_agents.policy.protocol import random_policy
from trl_agents.reflection import ScriptedCritic
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.pool import LocalPool

RECIPES = Path(__file__).parents[2] / "recipes"
STOCK = dict(baseline=True)
# On a CPU, larger passes than this have nothing more to gain, and run out of memory.
LARGEST_TRIAL = 3300


def build(options, recipe, preset, suite, parser=None, baseline=False, **changes):
    """A trainer with a recipe's settings, for one rollout."""
    trainer_class, extra = (RICOLTrainer, {"critic": ScriptedCritic()}) if "ricol" in recipe else (ShadowTrainer, {})
    known = {field.name for field in fields(trainer_class.config_class)}
    settings = {k: v for k, v in runpy.run_path(str(RECIPES / f"{recipe}.py"))[preset].items() if k in known}
    settings |= dict(max_rollouts=1, save_strategy="no", save_rollouts=False, disable_tqdm=True, environment_workers=0)
    settings |= dict(eval_strategy="no", eval_steps=None)
    config = trainer_class.config_class(**settings | changes | {"output_dir": tempfile.mkdtemp()})
    trainer = trainer_class(
        options.model, config, suite.tasks("train"), environment_factory=suite, action_parser=parser, **extra
    )
    trainer.remove_callback(PrinterCallback)
    # The start-up check is made once in a run, and is no part of a rollout.
    with trainer.player.model_backend() as backend, backend.sampler(ReplyLimits(1.0, 1, bool)):
        return use_baseline(trainer) if baseline else trainer


def best_size(trainer, queries, training):
    """Time one pass of TRL's scoring at each batch size, from 1 up."""
    rates, size = {}, 1
    while size <= len(queries) and (size == 1 or padded_size(queries[:size]) <= LARGEST_TRIAL):
        if size == 1 and 2 * padded_size(queries[:1]) > LARGEST_TRIAL:
            return 1
        batch, start = queries[:size], time.perf_counter()
        with torch.set_grad_enabled(training):
            scores = trainer.player.runner.score(trainer.model, batch)
        if training:
            sum(result.logps.sum() for result in scores).backward()
            trainer.model.zero_grad()
        rates[size] = sum(padded_size([query]) for query in batch) / (time.perf_counter() - start)
        # Two sizes in a row have brought nothing.
        if len(rates) > 2 and max(rates, key=rates.get) < size // 2:
            break
        size *= 2
    print(
        f"  baseline, {'training' if training else 'scoring'}: tokens/s by batch size:",
        {s: round(r) for s, r in rates.items()},
    )
    return max(rates, key=rates.get)


def report(ours, stock):
    print(f"  ours:     {ours}\n  baseline: {stock}")
    print(
        f"  {stock.seconds / ours.seconds:.1f} times as fast, on {stock.tokens / ours.tokens:.1f} times fewer tokens",
        flush=True,
    )


def alfworld(options):
    return ALFWorld.demo() if options.alfworld_dir == "demo" else ALFWorld(options.alfworld_dir)


def shadow_update(options):
    """part of an update at the paper's settings, on 16 groups of random ALFWorld episodes with 100-token replies"""
    suite, rng = alfworld(options), random.Random(0)
    trainer = build(options, "shadow_alfworld", "PAPER", suite, max_packed_tokens=2048)
    assignments = assign_tasks(trainer.train_dataset, trainer.progress.plan.task_rows(0), 8, seed=0)
    episodes = EpisodeLoop(LocalPool(suite), 50, 2).play(assignments, random_policy).episodes
    prompts = [trainer.player.mode.prompter(step.situation).ids for episode in episodes for step in episode.steps]
    tokens = range(20, min(trainer.model.config.vocab_size, 20_000))
    draws = [Response(Query(prompt, (tuple(rng.choices(tokens, k=100)),)), 0, (-12.0,) * 100) for prompt in prompts]
    samples = [Sample(draw, 100, {"advantage": rng.gauss()}) for draw in draws]
    update = cut_into_updates(samples, trainer.progress.plan.updates_for(len(samples)), seed=0)[0]
    update = update[: options.update_samples]

    def run(trainer, size):
        trainer.current_gradient_accumulation_steps, trainer.args.per_device_train_batch_size = 1, size
        with measured(trainer.model, trainer.ref_model) as cost:
            loss, _ = trainer.compute_gradients(trainer.model, update)
        print(f"  loss {float(loss):.4f}")
        return cost

    ours = run(trainer, trainer.args.per_device_train_batch_size)
    trainer = build(options, "shadow_alfworld", "PAPER", suite, **STOCK)
    report(ours, run(trainer, best_size(trainer, [sample.response.query for sample in update], training=True)))


def whole_rollout(options, recipe, suite, **settings):
    """`train()` for one rollout and its updates, optimizer steps included."""
    played = []

    def run(trainer):
        prepare = trainer.objectives[0].prepare
        trainer.objectives[0].prepare = lambda rollout: played.append(rollout.episodes) or prepare(rollout)
        with measured(trainer.model) as cost:
            trainer.train()
        return cost

    ours = run(build(options, recipe, "CPU", suite, **settings))
    queries = [step.decision.response.query for episode in played[0] for step in episode.steps]
    trial = build(options, recipe, "CPU", suite, **settings, **STOCK)
    sizes = {
        "per_device_eval_batch_size": best_size(trial, queries, training=False),
        "per_device_train_batch_size": best_size(trial, queries, training=True),
    }
    del trial
    stock = run(build(options, recipe, "CPU", suite, **settings, **STOCK, **sizes))
    actions = [[step.action for episode in episodes for step in episode.steps] for episodes in played]
    mean_actions = sum(len(query.replies) for query in queries) / len(queries)
    print(
        f"  {len(queries)} steps, {len(set(queries))} distinct, {mean_actions:.0f} actions each; same episodes: "
        f"{actions[0] == actions[1]}"
    )
    report(ours, stock)


def ricol_babyai(options):
    """RICOL's two scorings and its update, on 2 episodes of 8 steps of GoToLocal with six actions and full captions"""
    whole_rollout(
        options, "ricol_babyai", BabyAI("GoToLocal"), tasks_per_rollout=2, max_episode_steps=8, updates_per_rollout=1
    )


def ricol_alfworld(options):
    """the same on the first step of one ALFWorld game, since the baseline takes minutes for each"""
    settings = dict(tasks_per_rollout=1, max_episode_steps=1, updates_per_rollout=1)
    whole_rollout(options, "ricol_alfworld", alfworld(options), **settings)


def choose_rollout(options):
    """a rollout of SHADOW and its 4 updates, on 8 episodes of one GoToObj task"""
    whole_rollout(options, "shadow_babyai", BabyAI("GoToObj", "move", "terse"), tasks_per_rollout=1, num_generations=8)


def generate_rollout(options):
    """playing the first steps of 2 groups of 8 ALFWorld episodes, with replies of 10 to 200 tokens"""
    suite, replies = alfworld(options), []

    def run(**settings):
        settings |= dict(max_episode_steps=options.episode_steps, max_completion_length=200, beta=0.0)
        trainer = build(
            options, "shadow_alfworld", "PAPER", suite, any_action, **{"max_packed_tokens": 2048} | settings
        )
        assignments = assign_tasks(trainer.train_dataset, trainer.progress.plan.task_rows(0)[:2], 8, seed=0)
        for assignment in assignments:
            suite().reset(**assignment.task)
        use_reply_lengths(trainer, 10, 200)
        with measured(trainer.model) as cost, trainer.player.model_backend() as backend:
            episodes = trainer.player.play(trainer.player.mode.policy(backend, 1.0), assignments)
            replies.append([step.decision.response.query.replies[0] for episode in episodes for step in episode.steps])
        return cost

    ours = run()
    # A trial of one step is too short to tell which size is the faster.
    costs = {size: run(per_device_eval_batch_size=size, **STOCK) for size in (8, 16)}
    print("  baseline: seconds by batch size:", {size: round(cost.seconds, 1) for size, cost in costs.items()})
    stock = min(costs.values(), key=lambda cost: cost.seconds)
    same = sum(a == b for a, b in zip(replies[0], replies[-1], strict=False))
    print(
        f"  {len(replies[0])} replies of {sum(map(len, replies[0])) / len(replies[0]):.0f} tokens on average; {same} "
        "the same"
    )
    report(ours, stock)
