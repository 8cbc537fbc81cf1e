"""Whether the tool recipe's agent solves the same tasks behind a server as in its trainer, greedily.

python -m benchmarks.served_agent FOLDER [--tasks 16] [--base_url URL]
"""

import argparse
import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from openai import APIConnectionError, OpenAI
from transformers.utils import get_json_schema

from trl_agents import ShadowConfig, ShadowTrainer

STEPS, TOKENS = 4, 48
_STARTING_SECONDS = 300


@contextlib.contextmanager
def transformers_serve(folder):
    """Run the real server on loopback, and give its address."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder), "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    base_url = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    ) as server:
        try:
            deadline = time.monotonic() + _STARTING_SECONDS
            while not _answers(base_url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("`transformers serve` did not start.")
                time.sleep(0.5)
            yield base_url
        finally:
            server.terminate()


def _answers(base_url):
    try:
        OpenAI(base_url=base_url.removesuffix("/v1"), api_key="none", max_retries=0).get("/health", cast_to=object)
    except APIConnectionError:
        return False
    return True


def play_served(client, model, office, task):
    """Return the final answer. Nothing of trl_agents takes part."""
    office.reset(**task)
    messages = list(task["prompt"])
    request = dict(model=model, tools=[get_json_schema(office.sql)], temperature=0, max_tokens=TOKENS)
    for _ in range(STEPS):
        reply = client.chat.completions.create(messages=messages, **request).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            try:
                result = office.sql(**json.loads(call.function.arguments))
            except Exception as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an output folder of recipes/shadow_tools.py")
    parser.add_argument("--tasks", type=int, default=16)
    parser.add_argument("--base_url", help="of a server that is running. By default, `transformers serve` is started")
    options = parser.parse_args()
    recipe = runpy.run_path(str(Path(__file__).parents[1] / "recipes/shadow_tools.py"))
    suite = recipe["OfficeQuestions"]()
    tasks = suite.tasks("test").select(range(options.tasks))

    limits = dict(max_episode_steps=STEPS, max_completion_length=TOKENS, eval_temperature=0, temperature=1.0)
    trainer = ShadowTrainer(options.folder, ShadowConfig(tempfile.mkdtemp(), **limits), environment_factory=suite)
    episodes, _ = trainer.evaluate_episodes(tasks)

    office = recipe["Office"]()
    solved = same_answers = same_outcomes = 0
    with contextlib.nullcontext(options.base_url) if options.base_url else transformers_serve(options.folder) as url:
        client = OpenAI(base_url=url, api_key="none")
        for task, episode in zip(tasks, episodes, strict=True):
            answer = play_served(client, options.folder, office, task)
            is_solved = bool(office.get_reward(answer))
            print(f"{len(episode.steps)} turns: {episode.final_answer!r}, served {answer!r}, solved {is_solved}")
            solved += is_solved
            same_answers += answer == episode.final_answer
            same_outcomes += is_solved == episode.success
    print(
        f"Of {len(tasks)} tasks, the trainer solved {sum(one.success for one in episodes)} and the server {solved}. "
        f"{same_outcomes} had the same outcome, and {same_answers} the same answer."
    )


if __name__ == "__main__":
    main()
