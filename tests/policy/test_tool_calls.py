"""Replies that are almost calls, prompts that are too long, and the schemas of bare functions."""

from dataclasses import replace

import pytest

from tests.chats import decide, shipped_tokenizer
from trl_agents import episodes_from_rollouts
from trl_agents._utils.tool_calls import NO_CALL_YET
from trl_agents.envs.tool_schemas import schema_of
from trl_agents.episodes import Decision, Situation, Turn
from trl_agents.policy.modes import make_mode
from trl_agents.policy.settings import ActingSettings


def dig(depth: int | None = None): ...


START = Situation("Find water.", NO_CALL_YET, action_mode="tool", is_chat=True, tools=(schema_of(dig),))
CALL = '{"name": "dig", "arguments": {"depth": 3}}'


def mode_of(template, action_mode="tool", **settings):
    tokenizer = shipped_tokenizer(template, ["<|constrain|>"])
    return make_mode(tokenizer, (), ActingSettings(action_mode, history="transcript", **settings))


def action_in(template, reply):
    mode = mode_of(template, max_prompt_length=9000)
    return decide(mode, START, [*mode.chat.template.encode(reply, as_text=False), *mode.chat.ending]).action


@pytest.mark.parametrize(
    "template, reply, action",
    [
        ("qwen2_5", f"{CALL}\n</tool_call>", ""),
        ("qwen3", f"<think>Is <tool_call> right?</think><tool_call>{CALL}</tool_call>", CALL),
        ("qwen3_5_think", "Hm.</think><tool_call>\n<function=dig>\n<parameter=depth>\n3", ""),
        ("qwen3_5_think", "Hm.</think><tool_call>\ndig(depth=3)\n</tool_call>", ""),
        ("qwen3_5_think", "Hm.</think><tool_call><function=dig><parameter=depth>3</function></tool_call>", ""),
        (
            "qwen3_5_think",
            "</think><tool_call><function=dig><parameter=depth>3</parameter></function></tool_call>",
            CALL,
        ),
        ("glm4moe", "<think></think><tool_call>dig\n<arg_key>depth</arg_key>\n<arg_value>3\n</tool_call>", ""),
        ("gptoss", '<|channel|>commentary to=functions.dig <|constrain|>json<|message|>{"depth":3}<|call|>', CALL),
        ("gptoss", '<|channel|>commentary to=functions.dig<|message|>{"depth":3}<|call|>', CALL),
    ],
)
def test_a_call_is_read_whole_or_not_at_all(template, reply, action):
    assert action_in(template, reply) == action


def test_a_long_result_loses_its_middle_and_keeps_its_call():
    turns = tuple(Turn(seen, (), True, CALL, CALL) for seen in (NO_CALL_YET, "sand " * 300))
    history = tuple((turn.observation, turn.action) for turn in turns)
    situation = replace(START, observation=f"top {'rock ' * 300}bottom", turns=turns, history=history)
    prompt = mode_of("qwen2_5", max_prompt_length=1100).prompter(situation)
    assert [message["role"] for message in prompt.messages] == ["user", "assistant", "tool"]
    question, _, result = (message["content"] for message in prompt.messages)
    assert question == "Find water." and result.startswith("top") and result.endswith("bottom")
    assert prompt.shortened and CALL in prompt.text and 1090 < len(prompt.ids) <= 1100


@pytest.mark.parametrize("action_mode", ["tool", "generate"])
def test_a_long_logged_chat_keeps_its_question(action_mode):
    turn = [
        {"role": "assistant", "content": f"<tool_call>{CALL}</tool_call>"},
        {"role": "tool", "content": "mud " * 30},
    ]
    chat = [{"role": "user", "content": "Where is the well?"}, *turn * 8]
    (episode,) = episodes_from_rollouts([{"messages": chat, "reward": 1}])
    prompter = mode_of("qwen2_5", action_mode, max_prompt_length=900).prompter
    prompts = list(map(prompter, episode.situations(0, action_mode, "transcript")))
    assert prompts[-1].shortened and all("Where is the well?" in prompt.text for prompt in prompts)


def test_an_answer_with_a_name_is_not_learnt_as_a_call():
    mode = mode_of("qwen2_5")
    (reply,) = mode.demonstration(START, mode.prompter(START), Decision('{"name": "Ada"}'), "").query.replies
    assert mode.chat.decode_reply(reply) == '{"name": "Ada"}'


@pytest.mark.parametrize("template, is_learnt", [("qwen2_5", True), ("llama3_1", False), ("gptoss", False)])
def test_two_calls_are_skipped_where_the_template_writes_one(template, is_learnt):
    mode, both = mode_of(template, max_prompt_length=9000), f"[{CALL}, {CALL}]"
    assert bool(mode.demonstration(START, mode.prompter(START), Decision(both), "")) == is_learnt
    after = replace(START, observation='["clay", "water!"]', turns=(Turn(NO_CALL_YET, (), True, both, both),))
    assert "water!" in mode.prompter(after).text


def test_a_function_without_a_docstring_keeps_its_types():
    def bare(a: int | None, b: dict, c: list[float], d, e=3, f=True, g: "Unknown" = 0): ...  # noqa: F821

    properties = schema_of(bare)["function"]["parameters"]["properties"]
    kinds = ["integer", "object", "array", "string", "integer", "boolean", "string"]
    assert [one["type"] for one in properties.values()] == kinds
