"""`trl-agents play`: take the agent's place in an episode, and see what it would see."""

import argparse
import json
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from typing import Any

from trl_agents._utils.errors import EnvironmentFailure
from trl_agents._utils.texts import printable, task_name
from trl_agents.cli.environments import add_environment_arguments, load_factory, load_tasks
from trl_agents.envs.mix import as_source
from trl_agents.episodes import Decision, Situation
from trl_agents.policy.parsing import match_action, parse_action
from trl_agents.policy.prompts import as_text, default_prompt
from trl_agents.policy.settings import ACTION_MODES, HISTORIES, ActingSettings, find_agent_file
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.play import play
from trl_agents.rollout.pool import LocalPool


def add_command(commands: Any) -> None:
    parser = commands.add_parser("play", help="play an environment yourself, and see the agent's prompt")
    add_environment_arguments(parser, split="train")
    parser.add_argument("--task", default="0", help="a row number, a task_id, or a whole task as JSON")
    parser.add_argument("--model_name_or_path", help="apply its chat template, and a trained agent's settings")
    default = "as in the trainers' configs (default: the model's saved setting)"
    parser.add_argument("--action_mode", choices=ACTION_MODES, help=default)
    parser.add_argument("--history", choices=HISTORIES, help=default)
    for name in ("history_length", "max_episode_steps", "max_prompt_length"):
        parser.add_argument(f"--{name}", type=int, help=default)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.max_prompt_length is not None and not options.model_name_or_path:
        raise ValueError("`--max_prompt_length` counts tokens, so it needs `--model_name_or_path`.")
    factory = load_factory(options)
    task = _find_task(factory, options)
    saved = find_agent_file(options.model_name_or_path) if options.model_name_or_path else {}
    if saved.get("prompt_builder"):
        print(
            f"This agent was trained with its own prompt builder, {saved['prompt_builder']}. This is the default one."
        )
    settings = ActingSettings().updated(saved).updated(vars(options))
    show = _show_tokens(options.model_name_or_path, settings) if options.model_name_or_path else _show_messages

    def person(situations: Sequence[Situation], _: Sequence[int]) -> list[Decision]:
        print(printable(f"\n{show(situations[0])}"))
        return [Decision(_ask(situations[0], settings.action_mode))]

    print("Type an action or a whole reply. ? numbers the actions, #N takes one, and Ctrl-D leaves.")
    with closing(LocalPool(as_source(factory))) as pool:
        try:
            (episode,) = play(
                nullcontext(person), pool, assign_tasks([task], [0], 1, 0), settings, alone=True
            ).episodes
        except (EOFError, KeyboardInterrupt):
            print()
            return
        except EnvironmentFailure:
            hint = "" if task else ' If `reset` needs a task, give one as --task \'{"name": "value"}\'.'
            raise EnvironmentFailure(f"The environment failed, as shown above.{hint}") from None
    score = "" if episode.score is None else f", score {episode.score:g}"
    print(printable(f"\n{episode.steps[-1].next_observation}\n"))
    ending = "with unknown success" if episode.ending == "finished" else f"in {episode.ending}"
    print(f"Ended {ending} after {len(episode.steps)} steps: reward {episode.total_reward:g}{score}.")


def _find_task(factory: Any, options: argparse.Namespace) -> dict[str, Any]:
    wanted = options.task
    if wanted.lstrip().startswith("{"):
        try:
            return json.loads(wanted)
        except ValueError as error:
            raise ValueError(f"`--task` is not valid JSON ({error}).") from None
    tasks = list(load_tasks(factory, options))
    by_name = {str(row): task for row, task in enumerate(tasks)}
    by_name |= {task_name(task["task_id"]): task for task in tasks if "task_id" in task}
    if wanted not in by_name:
        raise ValueError(
            f"`--task` is {wanted!r}. Use a task_id of the split, a row from 0 to {len(tasks) - 1}, or JSON."
        )
    return by_name[wanted]


def _ask(situation: Situation, action_mode: str) -> str:
    numbered = {f"#{number}": action for number, action in enumerate(situation.actions, 1)}
    while True:
        typed = input("> ").strip()
        action = numbered.get(typed) or match_action(typed, situation.actions)
        if typed == "?" and not action:
            listed = "\n".join(f"{number:>4}  {name}" for number, name in numbered.items())
            print(printable(listed) or "No actions are listed.")
        elif action:
            return action
        elif action_mode == "choose":
            print('In "choose" the agent can only take a listed action. ? shows them.')
        elif typed:
            return parse_action(typed, situation.actions).action if "<action>" in typed.lower() else typed


def _show_messages(situation: Situation) -> str:
    return as_text(default_prompt(situation))


def _show_tokens(model: str, settings: ActingSettings) -> Callable[[Situation], str]:
    from trl_agents._utils.hardware import has_accelerator
    from trl_agents.models.loading import load_processing_class
    from trl_agents.policy.chat import ChatFormat
    from trl_agents.policy.prompts import Prompter

    chat = ChatFormat(load_processing_class(model, {}, disable_cpu_tiling=not has_accelerator()), settings=settings)
    prompter = Prompter(chat, default_prompt, settings.max_prompt_length)

    def show(situation: Situation) -> str:
        prompt = prompter(situation)
        return f"{prompt.text}\n({len(prompt.ids)} tokens{', shortened to fit' if prompt.shortened else ''})"

    return show
