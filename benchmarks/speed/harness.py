"""The cost of the server: one tool task, played directly and by an agent that calls the model over HTTP."""

import tempfile
from statistics import fmean, median

from openai import OpenAI

from benchmarks.served_agent import STEPS, TOKENS, play_served
from benchmarks.speed.against_grpo import RECIPE, tool_agent
from benchmarks.speed.measuring import measured
from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents.envs import Harness

REPEATS = 3


def office_agent(base_url, api_key, **task):
    """The loop that the trainer runs itself when it plays directly. Each episode makes a client of its own."""
    office = RECIPE["Office"]()
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        return bool(office.get_reward(play_served(client, "policy", office, task)))


def through_the_server(options):
    """64 episodes at once of the tool recipe's task, as 8 tasks of 8. The server's start and stop are included."""
    suite = RECIPE["OfficeQuestions"]()
    tasks = suite.tasks("validation").select(range(8))
    settings = dict(action_mode="tool", max_episode_steps=STEPS, max_completion_length=TOKENS, temperature=1.0)
    settings |= dict(eval_temperature=1.0, num_generations_eval=8, per_device_eval_batch_size=64, disable_tqdm=True)
    config = ShadowConfig(tempfile.mkdtemp(), **settings)
    factories = {"directly": suite, "through the server": Harness(office_agent)}
    training = suite.tasks("train")
    trainers = {
        label: ShadowTrainer(tool_agent(options), config, training, environment_factory=factory)
        for label, factory in factories.items()
    }
    seconds = {label: [] for label in trainers}
    for trainer in trainers.values():
        # A trainer's first play probes the model, and imports the server.
        trainer.player.evaluate(tasks.select([0]), "warm-up")
    for _ in range(REPEATS):
        for label, trainer in trainers.items():
            with measured(trainer.model) as cost:
                episodes, metrics = trainer.player.evaluate(tasks, label)
                trainer.player.close()
            seconds[label].append(cost.seconds)
            turns = fmean(len(episode.steps) for episode in episodes)
            print(
                f"  {label}: {cost}, {cost.cpu_seconds:.1f} CPU-seconds. {len(episodes)} episodes of {turns:.2f} "
                f"turns, {metrics['success_rate']:.0%} solved",
                flush=True,
            )
    print(f"  ratio of the medians {median(seconds['through the server']) / median(seconds['directly']):.2f}")
