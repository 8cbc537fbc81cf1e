"""Every chat template that TRL ships, and the settings for where a template is silent."""

import datetime
from dataclasses import replace
from functools import cache

import pytest
from transformers.utils import chat_template_utils, get_json_schema

from tests.chats import TEMPLATES, decide, shipped_tokenizer
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer
from trl_agents import Situation
from trl_agents.episodes import Decision, Turn
from trl_agents.policy.modes import make_mode
from trl_agents.policy.settings import ActingSettings

RULES = "Maps are in /srv/thinkpad, or else /no_think."
FORK = Situation("Get home.", "The road forks.", ("left", "right"), RULES)
MUSING = "Perhaps <action>left</action>, but that is the swamp."
every_template = pytest.mark.parametrize("name", TEMPLATES)


def walk(way: str, miles: int):
    """Walk some way.

    Args:
        way: Where to.
        miles: How far.
    """


@cache
def mode_of(name, **settings):
    return make_mode(shipped_tokenizer(name), (), ActingSettings(max_prompt_length=9000, **settings))


def written(mode, text):
    return mode.chat.template.encode(text, as_text=False)


def test_there_are_templates_to_try():
    assert len(TEMPLATES) > 25


@every_template
@pytest.mark.parametrize("action_mode", ["generate", "choose"])
def test_the_prompt_has_all_that_was_shown_on_any_day(name, action_mode, monkeypatch):
    situation, mode = replace(FORK, action_mode=action_mode), mode_of(name, action_mode=action_mode)
    prompt = mode.prompter(situation)
    assert all(part in prompt.text for part in (RULES, FORK.goal, FORK.observation))
    assert mode.chat.template.tokenizer.decode(prompt.ids) == prompt.text

    class Later(datetime.datetime):
        now = classmethod(lambda cls, tz=None: cls(2040, 2, 3))

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert mode_of.__wrapped__(name, action_mode=action_mode).prompter(situation) == prompt


@every_template
def test_choose_scores_an_action_as_an_answer_and_ends_the_turn(name):
    mode = mode_of(name, action_mode="choose")
    chat, after = mode.chat, mode.prompter(replace(FORK, action_mode="choose")).text.rpartition(FORK.observation)[2]
    start, end = chat.reasoning.markers
    assert after.count(start) <= after.count(end)
    later = chat.template.render([{"role": role, "content": "~"} for role in ("user", "assistant", "user")])
    last = chat.template.render([{"role": role, "content": "~"} for role in ("user", "assistant")], prompt=False)
    ending = chat.decode_reply(chat.ending, with_ending=True)
    assert chat.ending[-1] in chat.stop_ids and (f"~{ending}" in later or f"~{ending}" in last)


@every_template
def test_an_action_in_a_thought_is_no_action(name):
    mode = mode_of(name)
    reasoning = mode.chat.reasoning
    start, end = reasoning.markers
    # A template that closes the thought itself leaves the model to open another.
    opening = "" if reasoning.opening and end not in reasoning.opening else start
    closed = decide(mode, FORK, written(mode, f"{opening}{MUSING}{end}<action>right</action> and on"))
    assert (closed.action, closed.well_formed) == ("right", True) and closed.completion.endswith("</action>")
    if reasoning.known:
        assert decide(mode, FORK, written(mode, f"{opening}{MUSING} So I should")).action == ""


@every_template
def test_a_transcript_grows_by_the_very_tokens_that_were_sampled(name):
    mode = mode_of(name, history="transcript")
    situation = replace(FORK, is_chat=True)
    first = decide(mode, situation, written(mode, "<think>Hm.</think><action>left</action>"))
    before, (tokens,) = first.response.query.prompt, first.response.query.replies
    turn = Turn(FORK.observation, FORK.actions, False, first.action, first.completion, tokens=tokens)
    prompt = mode.prompter(replace(situation, observation="A swamp.", turns=(turn,)))
    assert prompt.ids[: len(before + tokens)] == before + tokens and "A swamp." in prompt.text


@every_template
def test_a_tool_call_is_read_back_and_its_result_is_shown(name):
    mode = mode_of(name, action_mode="tool", history="transcript")
    situation = replace(FORK, action_mode="tool", is_chat=True, tools=(get_json_schema(walk),))
    call = '{"name": "walk", "arguments": {"miles": 3, "way": "left"}}'
    (tokens,) = mode.demonstration(situation, mode.prompter(situation), Decision(call), "").query.replies
    decision = decide(mode, situation, tokens)
    assert decision.action == call and decision.well_formed and "Walk some way." in decision.prompt

    turn = Turn(FORK.observation, (), True, call, decision.completion, tokens=decision.response.query.replies[0])
    later = replace(situation, observation="You are home.", turns=(turn,))
    prompt = mode.prompter(later)
    assert prompt.text.startswith(decision.prompt + decision.completion) and "You are home." in prompt.text
    (tokens,) = mode.demonstration(later, mode.prompter(later), Decision('{"answer": "Home"}'), "").query.replies
    assert decide(mode, later, tokens).action == '{"answer": "Home"}'


@pytest.mark.parametrize(
    ("name", "ending", "answer_prefix"),
    [
        ("phi3_5", "<|end|>", ""),
        ("glm4moe", "<|user|>", "\n<think></think>\n"),
        ("gptoss", "<|return|>", "<|channel|>final<|message|>"),
        ("qwen3_thinking_2507", "<|im_end|>", "\n</think>\n\n"),
    ],
)
def test_the_end_of_a_turn_and_the_place_of_the_answer(name, ending, answer_prefix):
    chat = mode_of(name).chat
    assert (chat.decode_reply(chat.ending, with_ending=True), chat.reasoning.answer_prefix) == (ending, answer_prefix)


def test_markers_can_be_given_where_the_template_is_silent():
    settings = ActingSettings(reasoning_markers=["((", "))"], end_of_turn="<|start|>")
    mode = make_mode(tiny_tokenizer(), (), settings)
    assert decide(mode, FORK, written(mode, f"(({MUSING}))<action>right</action>")).action == "right"
    assert decide(mode, FORK, written(mode, "Done.<|start|><action>left</action>")).action == ""
    choosing = make_mode(tiny_tokenizer(), (), ActingSettings("choose", answer_prefix="I go "))
    assert choosing.prompter(replace(FORK, action_mode="choose")).text.endswith("assistant\nI go ")


def test_a_stop_string_ends_a_reply_but_not_a_thought():
    mode = make_mode(tiny_tokenizer(), (), ActingSettings(stop_strings=["</sql>", "§"]))
    reply = "<think>As in </sql>.</think><sql>1</sql>"
    assert decide(mode, FORK, written(mode, f"{reply} and on")).completion == reply
    assert decide(mode, FORK, written(mode, "One § two")).completion == "One §"


def test_a_template_that_loses_a_message_stops_the_run():
    with pytest.raises(ValueError, match="leaves the user's message out"):
        make_mode(tiny_tokenizer(CHAT_TEMPLATE.replace("m.content", "m.text")), (), ActingSettings())
    only_first = tiny_tokenizer(CHAT_TEMPLATE.replace("in messages", "in messages[:1]"))
    chat = [{"role": "user", "content": "Hello."}, {"role": "user", "content": "The road forks."}]
    with pytest.raises(ValueError, match="would not see 'The road forks"):
        make_mode(only_first, (), ActingSettings(), prompt_builder=lambda _: chat).prompter(FORK)
