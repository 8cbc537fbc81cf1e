"""Outside agents against the real server, with a policy whose replies are dictated."""

import json
import threading
from contextlib import closing, nullcontext
from unittest.mock import Mock

from openai import OpenAI

from tests.chats import _sampler, shipped_tokenizer
from trl_agents.envs import Harness
from trl_agents.envs.mix import as_source, equipped
from trl_agents.policy.modes import make_mode
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.judges import Judges
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.play import play
from trl_agents.rollout.worker_pool import make_pool

QWEN = shipped_tokenizer("qwen2_5")
STOCK = {"name": "stock", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}
CHAT_TOOLS = [{"type": "function", "function": STOCK}]


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def client_of(base_url, api_key, **options):
    return OpenAI(base_url=base_url, api_key=api_key, **{"max_retries": 0} | options)


def asking(base_url, api_key, **options):
    """Return a function from a chat, in which a text is the user's, to the reply's text."""
    client = client_of(base_url, api_key, **options)

    def ask(*chat, **fields):
        messages = [{"role": "user", "content": one} if isinstance(one, str) else one for one in chat]
        return client.chat.completions.create(model="m", messages=messages, **fields).choices[0].message.content

    return ask


def said(text, role="assistant"):
    return {"role": role, "content": text}


def play_agent(
    agent, write=lambda prompt, seed: "Fine.", tasks=({},), *, times=1, tokenizer=QWEN, timeout=None, **settings
):
    """Return what was played. The policy's reply to a prompt's text is `write(prompt, seed)`."""

    def ids(prompt, seed):
        text = write(tokenizer.decode(prompt), seed)
        return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    judges = Judges.of(settings.pop("reward_funcs", None), None, None)
    acting = ActingSettings(**{"action_mode": "tool", "max_prompt_length": 20_000} | settings)
    backend = Mock(sampler=lambda limits: nullcontext(_sampler(limits, ids)))
    policy = make_mode(tokenizer, (), acting).policy(backend, 1.0)
    source = as_source(agent if isinstance(agent, Harness | dict) else Harness(agent))
    with closing(make_pool(equipped(source, (), judges is not None, False), timeout=timeout)) as pool:
        assignments = assign_tasks(tasks, range(len(tasks)), times, seed=0)
        return play(policy, pool, assignments, acting, max_dropped_rate=1.0, judges=judges)


def episode_of(agent, *args, **options):
    """Of an agent whose own assertions must hold."""
    played = play_agent(agent, *args, **options)
    (episode,) = played.episodes
    return episode


def harness_threads():
    return [
        thread.name for thread in threading.enumerate() if thread.name in ("trl_agents agent", "trl_agents server")
    ]
