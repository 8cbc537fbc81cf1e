"""Messages as the record: what is played, imitated and exported is what was given and written."""

import dataclasses
import enum
import json
from contextlib import closing
from unittest.mock import Mock

import pytest
from pydantic import BaseModel

from tests.chats import TEMPLATES, decide, shipped_tokenizer
from trl_agents import TimeStep, episodes_from_rollouts
from trl_agents._utils.notices import Notices
from trl_agents.envs import ToolAdapter
from trl_agents.envs.protocol import ContractError, checked
from trl_agents.objectives import Rollout
from trl_agents.objectives.imitation import Imitation
from trl_agents.policy.conversation import prompt_and_completion
from trl_agents.policy.exporting import conversations_of
from trl_agents.policy.modes import make_mode
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.pool import LocalPool
from trl_agents.storage.format import episode_table
from trl_agents.trainers.sources import Demonstrations


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def calling(*hives, **others):
    calls = [
        {
            "id": f"call_{hive}",
            "type": "function",
            "function": {"name": "weigh", "arguments": {"z": "kg", "hive": hive}},
        }
        for hive in hives
    ]
    return said("assistant", "", tool_calls=calls) | others


def weigh(z: str, hive: str) -> str:
    """Read the scale.

    Args:
        z: The unit.
        hive: Its name.
    """
    return f"{hive}: 31"


TOOLS = list(checked(TimeStep("", tools=[weigh]), "").tools)
ASK = said("user", "Weigh the hives.")
CALL = '<tool_call>\n{"name": "weigh", "arguments": {"z": "kg", "hive": "east"}}\n</tool_call>'


def mode_of(template="qwen2_5", builder=None, **settings):
    settings = dict(action_mode="tool", history="transcript", max_prompt_length=9000) | settings
    return make_mode(shipped_tokenizer(template), (), ActingSettings(**settings), builder)


def played(environment, replies, task=None, mode=None):
    """An episode in which the model writes these replies, after it has been stored and read again."""
    mode = mode or mode_of()
    settings = mode.settings

    def policy(situations, _):
        reply = replies[situations[0].step]
        return [decide(mode, situations[0], [*mode.chat.template.encode(reply, as_text=False), *mode.chat.ending])]

    with closing(LocalPool(environment)) as pool:
        shown = dict(action_mode=settings.action_mode, history=settings.history)
        loop = EpisodeLoop(pool, len(replies), settings.history_length, **shown)
        (episode,) = loop.play(assign_tasks([task or {"prompt": [ASK]}], [0], 1, 0), policy).episodes
    (back,) = episodes_from_rollouts(episode_table(0, [episode], {}).to_pylist())
    assert [step.decision for step in back.steps] == [
        dataclasses.replace(step.decision, response=None) for step in episode.steps
    ]
    assert [(step.rules, step.tools) for step in back.steps] == [(step.rules, step.tools) for step in episode.steps]
    return back


def learnt(episodes, mode=None, context=10**6):
    """The text of each prompt and of the reply that is learnt after it."""
    mode = mode or mode_of()
    args = Mock(reply_template="<think></think><action>{action}</action>", **vars(mode.settings))
    backend = Mock()
    backend.model.config.get_text_config().max_position_embeddings = context
    samples = Imitation(from_expert=False).prepare(Rollout(episodes, 0, args, mode, backend, None)).samples
    decode = mode.chat.template.tokenizer.decode
    return [(decode(one.response.query.prompt), decode(one.response.query.replies[0])) for one in samples]


def logged(*messages):
    return episodes_from_rollouts([{"messages": list(messages), "tools": TOOLS, "reward": 1}])


def test_a_tasks_messages_and_the_models_own_come_through_playing_storing_exporting_and_imitating():
    prompt = [said("system", " Be brief.\n"), said("user", "Which is light?"), said("assistant", "East is."), ASK]
    episode = played(lambda: [weigh], [f"<think>Hm.</think>{CALL}", "31."], {"prompt": prompt}, mode_of("qwen3"))
    first, second = (step.decision for step in episode.steps)
    assert list(first.chat.messages) == prompt and list(first.chat.tools) == TOOLS
    assert first.message["reasoning_content"] == "Hm."
    assert list(first.message["tool_calls"][0]["function"]["arguments"]) == ["z", "hive"]
    assert second.chat.messages[4] == first.message and second.chat.messages[5]["content"] == "east: 31"

    whole = [*second.chat.messages, said("assistant", "31.")]
    assert prompt_and_completion(episode) == (prompt, whole[4:])
    assert [row["messages"] for row in conversations_of(episode, False)] == [whole]
    (given, reply), _ = learnt([episode], mode_of("qwen3"))
    assert given == first.prompt and reply == f"<think>\nHm.\n</think>\n\n{CALL}<|im_end|>"


class Desk:
    """It hands over after the first step, and the user speaks up beside the second result."""

    def reset(self, **_):
        self.steps = 0
        return TimeStep("Begin.", ["go"], goal="Help.", rules="You are TRIAGE.", tools=[{"name": "hand_over"}])

    def step(self, action):
        self.steps += 1
        if self.steps == 1:
            return TimeStep("Transferred.", ["go"], rules="You are BILLING.", tools=[weigh])
        return TimeStep("31", ["go"], messages=[said("tool", "31"), said("user", "Hurry!")])


@pytest.mark.parametrize("action_mode", ["tool", "generate"])
def test_rules_and_tools_that_change_hold_from_then_on(action_mode):
    mode = mode_of(action_mode=action_mode)
    reply = CALL if action_mode == "tool" else "<think></think><action>go</action>"
    episode = played(Desk, [reply] * 3, mode=mode)
    prompts = [step.decision.prompt for step in episode.steps]
    for texts in (prompts, [prompt for prompt, _ in learnt([episode], mode)]):
        assert [("TRIAGE" in text, "BILLING" in text) for text in texts] == [
            (True, False),
            (False, True),
            (False, True),
        ]
    before, after = conversations_of(episode, False)
    assert "TRIAGE" in before["messages"][0]["content"] and "BILLING" in after["messages"][0]["content"]
    assert [one.get("weight") for one in after["messages"] if one["role"] == "assistant"] == [0, None, None]
    if action_mode == "tool":
        assert ["Read the scale." in text for text in prompts] == [False, True, True] and after["tools"] == TOOLS
        assert "31\n</tool_response><|im_end|>\n<|im_start|>user\nHurry!" in prompts[2]


def test_what_a_prompt_builder_wrote_is_what_is_exported():
    mode = mode_of(builder=lambda situation: f"Now: {situation.observation}", action_mode="generate", history="window")
    episode = played(Desk, ["<action>go</action>"] * 2, mode=mode)
    assert [row["messages"] for row in conversations_of(episode, False)] == [
        [said("user", f"Now: {seen}"), said("assistant", "<action>go</action>")] for seen in ("Begin.", "Transferred.")
    ]


@pytest.mark.parametrize("reply", ["", CALL, "<think>Hm.</think>31", "on and " * 9])
def test_without_tools_any_reply_is_the_answer_as_it_was_written(reply):
    class Question:
        def reset(self, **_):
            return TimeStep("Asked.", messages=[ASK])

        def step(self, action):
            return TimeStep(action, terminated=True)

    limit = 20 if reply.startswith("on") else 200
    episode = played(Question, [reply], mode=mode_of(max_completion_length=limit))
    assert prompt_and_completion(episode) == ([ASK], [said("assistant", reply[:limit])])
    assert episode.final_answer == reply[:limit].rpartition("</think>")[2].strip()


def test_messages_of_an_environment_that_cannot_be_read_are_refused():
    with pytest.raises(ContractError, match="`messages` that cannot be used: message 0: its role is 'narrator'"):
        checked(TimeStep("", messages=[said("narrator", "")]), "Desk.step")


UNLIKE = ("qwen2_5", "qwen3", "qwen3_5_think", "gptoss", "gemma3", "gemma4", "llama3_1", "glm4moe")


@pytest.mark.parametrize(
    "template", [one if one in UNLIKE else pytest.param(one, marks=pytest.mark.slow) for one in TEMPLATES]
)
def test_every_template_shows_all_of_a_logged_chat_and_learns_its_replies(template):
    chat = [said("developer", "Keep bees."), ASK, calling("east", reasoning_content="First east.")]
    chat += [said("tool", "E31", tool_call_id="call_east"), said("user", "West too."), calling("west", weight=0)]
    chat += [said("tool", "W29"), said("assistant", '{"answer": "60"}', thinking="Add them.")]
    chat += [said("user", "Thanks."), said("assistant", "")]
    chat += [said("user", "Hello?"), said("assistant", "Here.")]
    mode = mode_of(template)
    (_, call), (_, answer), (prompt, last) = learnt(logged(*chat), mode)
    assert "east" in call and '{"answer": "60"}' in answer and "Here." in last
    parts = ["Keep bees.", ASK["content"], "E31", "West too.", "west", "W29", "Thanks.", "Hello?"]
    places = [prompt.index(part) for part in parts]
    assert places == sorted(places)
    if mode.chat.reasoning.markers[1] not in mode.chat.reasoning.opening:
        # Llama's templates write nothing beside a call.
        assert "Add them." in answer and ("First east." in call or template.startswith("llama3_"))
    if mode.chat.reasoning.markers[0] != "<think>":
        assert "<think>" not in call + answer


@pytest.mark.parametrize(
    "reply", [said("assistant", "Yes.", thinking="Hm."), said("assistant", "<think>Hm.</think>Yes.")]
)
def test_gpt_oss_learns_a_thought_in_its_analysis_channel(reply):
    ((_, text),) = learnt(logged(ASK, reply), mode_of("gptoss"))
    assert (
        text == "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"
    )


@pytest.mark.parametrize("template", ["qwen2_5", "phi3"], ids=["own format", "tags"])
def test_arguments_are_learnt_in_their_order_and_results_stand_by_their_calls(template):
    results = [said("tool", name.upper(), tool_call_id=f"call_{name}") for name in ("west", "north")]
    chat = [ASK, calling("east", "north", "west"), *results, said("assistant", "Done.")]
    (_, call), (prompt, _) = learnt(logged(*chat), mode_of(template))
    assert '{"z": "kg", "hive": "east"}' in call
    assert [part.split("<")[0].strip() for part in prompt.split("<tool_response>")[1:]] == ["", "NORTH", "WEST"]


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss": False}, {"loss_scale": 0.0}, {"train": False}])
@pytest.mark.parametrize("action_mode", ["tool", "generate"])
def test_a_masked_reply_is_context_and_is_not_learnt(mask, action_mode):
    chat = [ASK, said("assistant", "one", **mask), ASK, said("assistant", "two"), ASK]
    chat += [
        said("assistant", "three", **mask),
        ASK,
        said("assistant", "four"),
        ASK,
        said("assistant", "five", **mask),
    ]
    (_, two), (prompt, four) = learnt(logged(*chat), mode_of(action_mode=action_mode))
    assert "two" in two and "four" in four and all(word in prompt for word in ("one", "two", "three"))


def test_nothing_is_learnt_from_a_broken_call_on(caplog):
    broken = said("assistant", "", tool_calls=[{"function": {"name": "weigh", "arguments": "{oops"}}])
    chat = [ASK, calling("east"), said("tool", "31"), broken, said("tool", "Error."), said("assistant", "Sorry.")]
    demonstrations = Demonstrations([{"messages": chat}], has_environment=False)
    demonstrations.keep_usable("tool", Notices())
    assert len(learnt(demonstrations.episodes)) == 1 and "2 of the demonstrations' 3 steps are skipped" in caplog.text


@pytest.mark.parametrize(
    ("reply", "has_environment", "action_mode"),
    [("Welcome.", False, "tool"), ("Welcome.", True, None), ("Action: go", False, None)],
)
def test_a_plain_chat_is_imitated_as_it_is_unless_it_is_meant_for_an_environment(reply, has_environment, action_mode):
    rows = episode_table(0, episodes_from_rollouts([{"messages": [ASK, said("assistant", reply)], "group": 0}]), {})
    suggested = Demonstrations(rows.to_pylist(), has_environment).suggested
    assert (suggested.get("action_mode"), suggested["history"]) == (action_mode, "transcript")


@pytest.mark.parametrize(
    ("question", "reply", "context", "warning"),
    [
        ("la " * 400, "Yes.", 9000, "longer than `max_prompt_length` (900)"),
        ("Go.", "x " * 400, 9000, "Raise `max_completion_length`"),
        ("Go.", "x " * 100, 800, "the model knows 800"),
    ],
    ids=["prompt", "reply", "both"],
)
def test_a_demonstration_that_does_not_fit_is_told_of(caplog, question, reply, context, warning):
    learnt(logged(said("user", question), said("assistant", reply)), mode_of(max_prompt_length=900), context)
    assert [warning in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "nemotron_3_nano"])
def test_an_argument_in_xml_keeps_its_spaces(template):
    mode = mode_of(template)
    ((_, reply),) = learnt(logged(ASK, calling("    pass\n")), mode)
    (step,) = played(lambda: [weigh], [reply], mode=mode).steps
    assert json.loads(step.action)["arguments"]["hive"] == "    pass\n"


@pytest.mark.parametrize("key", ["inputSchema", "input_schema"])
def test_the_schemas_of_mcp_and_anthropic_are_functions(key):
    function = TOOLS[0]["function"]
    schema = {"name": "weigh", "description": function["description"], key: function["parameters"], "annotations": {}}
    (tool,) = checked(TimeStep("", tools=[schema]), "").tools
    assert tool["function"] == {name: function[name] for name in ("name", "description", "parameters")}


class Side(enum.Enum):
    EAST = "east"


class Frame(BaseModel):
    side: Side
    spare: "Frame | None" = None


def test_a_tool_gets_the_models_and_enums_that_it_asks_for():
    def swap(frames: list[Frame]) -> str:
        return frames[0].side.name

    adapter = ToolAdapter([swap])
    (tool,) = checked(adapter.reset(prompt="Go."), "").tools
    described = tool["function"]["parameters"]["properties"]["frames"]
    assert described["items"]["properties"]["side"]["enum"] == ["east"] and "$ref" not in json.dumps(described)
    assert adapter.step('swap(frames=[{"side": "east"}])').observation == "EAST"
    assert adapter.step('swap(frames=[{"side": "up"}])').observation.startswith("Error: 1 validation error")


@pytest.mark.parametrize("action", ["read()", "[read(), read(), read()]"])
def test_a_huge_result_loses_its_middle(action):
    def read():
        return "top" + "\0" * 1_000_001 + "end"

    adapter = ToolAdapter([read])
    adapter.reset(prompt="Go.")
    seen = checked(adapter.step(action), "").observation
    assert all(seen.count(part) == action.count("read") for part in ("top", "[...]", "end"))


def test_an_error_without_a_message_is_named():
    def wait():
        raise TimeoutError

    adapter = ToolAdapter([wait])
    adapter.reset(prompt="Go.")
    assert adapter.step("wait()").observation == "Error: TimeoutError"


@pytest.mark.parametrize("action_mode", ["tool", "choose"])
def test_a_step_of_a_long_transcript_costs_no_more_than_one_of_a_short_one(monkeypatch, action_mode):
    chat = [ASK, *[one for n in range(500) for one in (calling(f"{n:03}"), said("tool", f"{n:03} kg"))]]
    (episode,) = logged(*chat)
    situations = episode.situations(0, action_mode, "transcript")
    prompter = mode_of(action_mode=action_mode, max_prompt_length=1500).prompter
    sizes = []
    messages = type(prompter).messages
    monkeypatch.setattr(type(prompter), "messages", lambda *args: sizes.append(len(args[1].turns)) or messages(*args))

    def work(step):
        sizes.clear()
        prompt = prompter(situations[step])
        assert prompt.shortened and ASK["content"] in prompt.text and f"{step - 1:03} kg" in prompt.text
        assert len(prompt.ids) > 1500 - 250
        return len(sizes), sum(sizes)

    assert work(499) == work(100) and len(sizes) <= 8
