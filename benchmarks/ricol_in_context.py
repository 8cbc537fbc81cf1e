"""Figure 1 of the RICOL paper, small: how far feedback in the prompt moves an untrained policy towards the expert.

Retro-ICL gives each state the feedback on that state. ICL gives it all the feedback on another episode.
"""

import argparse
from dataclasses import replace
from statistics import fmean, stdev

import matplotlib.pyplot as plt
from common import BABYAI, MODEL
from plots import COLOURS, save

from trl_agents import Agent
from trl_agents.episodes import Episode, Step
from trl_agents.models.runner import ModelRunner
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.reflection import ScriptedCritic
from trl_agents.reflection.requests import requests_for
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.play import play
from trl_agents.rollout.pool import LocalPool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5, help="most steps in an episode")
    options = parser.parse_args()

    agent = Agent.from_pretrained(MODEL, action_mode="choose")
    prompter, backend = agent.mode.prompter, TransformersBackend(agent.model, ModelRunner())
    assignments = assign_tasks(BABYAI.tasks("test"), range(options.episodes), 1, seed=0)
    settings = replace(agent.settings, max_episode_steps=options.steps, history_length=0)
    episodes = play(agent.mode.policy(backend, 1.0), LocalPool(BABYAI.with_expert()), assignments, settings).episodes

    def expert_probability(episode: Episode, feedback: list[str | None]) -> float:
        def query(step: Step, text: str | None):
            played = step.decision.response.query
            return replace(played, prompt=prompter.with_feedback(step.situation, text).ids) if text else played

        scores = backend.score([query(*pair) for pair in zip(episode.steps, feedback, strict=True)])
        logps = [one.action_logps(1.0) for one in scores]
        pairs = zip(episode.steps, logps, strict=True)
        return fmean(float(logp[step.actions.index(step.expert_action)].exp()) for step, logp in pairs)

    results = {"no feedback": [expert_probability(episode, [None] * len(episode.steps)) for episode in episodes]}
    for style in ("verdict", "name"):
        feedback = [ScriptedCritic(style=style)(requests_for([episode], seed=0)) for episode in episodes]
        lessons = [
            " ".join(dict.fromkeys(f"At {s.observation}: {t}" for s, t in zip(episode.steps, texts, strict=True)))
            for episode, texts in zip(episodes, feedback, strict=True)
        ]
        results[f'ICL, "{style}"'] = [
            expert_probability(episode, [f"From another episode. {lessons[i - 1]}"] * len(episode.steps))
            for i, episode in enumerate(episodes)
        ]
        results[f'Retro-ICL, "{style}"'] = list(map(expert_probability, episodes, feedback))

    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for label, values in results.items():
        error = stdev(values) / len(values) ** 0.5
        axes.barh(label, fmean(values), xerr=error, color=COLOURS[("ICL" in label) + ("Retro" in label)])
        print(f"{label}: {fmean(values):.2f} +- {error:.2f}")
    states = sum(len(episode.steps) for episode in episodes)
    axes.set(xlabel="probability of the expert's action (± standard error over episodes)", xlim=(0, 1))
    axes.set_title(f"GoToObj, {states} states. The critic uses an expert.")
    axes.invert_yaxis()
    save(figure, "ricol_in_context.png")


if __name__ == "__main__":
    main()
