"""One chat in each maker's shape, generated chats there and back, and what cannot be read."""

import json
import math
import random

import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

from trl_agents import episodes_from_rollouts, load_rollouts
from trl_agents.cli import main
from trl_agents.credit import assign_credit
from trl_agents.policy.exporting import conversations_of
from trl_agents.storage.format import episode_table, write_episodes

RULES, QUESTION, THOUGHT, ANSWER = "You keep bees.", "How heavy is hive 3?", "Weigh it.", "It has 31 kg."
ARGUMENTS = {"unit": "kg", "hive": 3}
WRITTEN = json.dumps(ARGUMENTS)
PARAMETERS = {"type": "object", "properties": {"hive": {"type": "integer"}, "unit": {"type": "string"}}}
FUNCTION = {"name": "weigh", "description": "Read the scale.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "k1", "type": "function", "function": {"name": "weigh", "arguments": WRITTEN}}
BARE_CALL = json.dumps({"name": "weigh", "arguments": ARGUMENTS})


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def text(words, kind="text"):
    return [{"type": kind, "text": words}]


OPENAI = [
    said("system", RULES),
    said("user", QUESTION),
    said("assistant", None, tool_calls=[CALL]),
    said("tool", "31", tool_call_id="k1"),
    said("assistant", ANSWER),
]
ITEMS = [
    {"type": "message", **said("user", text(QUESTION, "input_text"))},
    {"type": "reasoning", "id": "rs", "summary": text(THOUGHT, "summary_text"), "encrypted_content": "sealed"},
    ResponseFunctionToolCall(type="function_call", call_id="k1", name="weigh", arguments=WRITTEN).model_dump(),
    {"type": "function_call_output", "call_id": "k1", "output": "31"},
]
OUTPUT = ResponseOutputMessage(
    id="m",
    type="message",
    role="assistant",
    status="completed",
    content=[{"type": "output_text", "text": ANSWER, "annotations": []}],
).model_dump()
ANTHROPIC = {
    "system": text(RULES),
    "tools": [{"name": "weigh", "description": "Read the scale.", "input_schema": PARAMETERS}],
    "messages": [
        said("user", QUESTION),
        said(
            "assistant",
            [
                {"type": "thinking", "thinking": THOUGHT, "signature": "sealed"},
                {"type": "tool_use", "id": "k1", "name": "weigh", "input": ARGUMENTS},
            ],
        ),
        said("user", [{"type": "tool_result", "tool_use_id": "k1", "content": text("31")}]),
    ],
}
TAU2_CALL = {"id": "k1", "name": "weigh", "arguments": ARGUMENTS, "requestor": "assistant"}
TAU2_SIMULATION = {
    "task_id": "7",
    "trial": 0,
    "termination_reason": "user_stop",
    "reward_info": {"reward": 1.0},
    "messages": [
        said("user", QUESTION, tool_calls=None, turn_idx=0),
        said("assistant", None, tool_calls=[TAU2_CALL]),
        said("tool", "31", id="k1", requestor="assistant", error=False),
        said("user", None, tool_calls=[{"id": "u", "name": "peek", "arguments": {}, "requestor": "user"}]),
        said("tool", "Only the user sees this.", id="u", requestor="user"),
        said("assistant", ANSWER),
    ],
}
TAU2_ENVIRONMENT = {
    "policy": RULES,
    "tool_defs": {"weigh": {"name": "weigh", "doc": "Read the scale.", "params": PARAMETERS}},
}


def turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def valued(role, kind, value):
    return said(role, [{"type": kind, "value": value}])


def trace(messages, parents):
    nodes = [
        {"message": message, "parent": parent, "sampled": message["role"] == "assistant"}
        for message, parent in zip(messages, parents, strict=True)
    ]
    own = {"agent": {}, "task": {"key": "hive"}, "nodes": nodes, "tools": [{"type": "function", **FUNCTION}]}
    return {"env": {}, "task": {}, "traces": [own | {"rewards": {"right": {"score": 0.5, "weight": 2.0}}}]}


SHAPES = {
    "OpenAI": {"messages": OPENAI, "tools": [TOOL]},
    "OpenAI, before tools": {
        "messages": [
            *OPENAI[:2],
            said("assistant", None, function_call=CALL["function"]),
            said("function", "31", name="weigh"),
            OPENAI[4],
        ],
        "functions": [FUNCTION],
    },
    "OpenAI's request and response": {
        "request": {"model": "m", "messages": OPENAI[:4], "tools": [TOOL]},
        "response": {"choices": [{"message": ChatCompletionMessage(**OPENAI[4]).model_dump()}]},
    },
    "OpenAI, with arguments encoded twice": {
        "messages": [
            *OPENAI[:2],
            said(
                "assistant",
                None,
                tool_calls=[CALL | {"function": {"name": "weigh", "arguments": json.dumps(WRITTEN)}}],
            ),
            *OPENAI[3:],
        ],
        "tools": [TOOL],
    },
    "Responses": {
        "instructions": RULES,
        "input": ITEMS,
        "output": [OUTPUT],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "Responses' items as messages": {"instructions": RULES, "messages": [*ITEMS, OUTPUT], "tools": [FUNCTION]},
    "Anthropic": {"request": ANTHROPIC, "response": {"type": "message", **said("assistant", text(ANSWER))}},
    "Anthropic over HTTP": {
        "request": {"method": "POST", "body": ANTHROPIC},
        "response": {"status_code": 200, "body": json.dumps(said("assistant", text(ANSWER)))},
    },
    "MCP's tools": {
        "messages": OPENAI,
        "tools": [{"name": "weigh", "description": "Read the scale.", "inputSchema": PARAMETERS, "title": "Scale"}],
    },
    "ShareGPT": {
        "system": RULES,
        "conversations": turns(
            ("human", QUESTION), ("function_call", BARE_CALL), ("observation", "31"), ("gpt", ANSWER)
        ),
        "tools": json.dumps([FUNCTION]),
    },
    "Hermes": {
        "conversations": turns(
            ("system", RULES),
            ("human", QUESTION),
            ("gpt", f"<tool_call>\n{BARE_CALL}\n</tool_call>"),
            ("tool", "<tool_response>\n31\n</tool_response>"),
            ("gpt", ANSWER),
        ),
        "tools": json.dumps([TOOL]),
    },
    "LlamaFactory": {
        "messages": [
            valued("system", "text", RULES),
            valued("user", "text", QUESTION),
            valued("assistant", "tool_call", BARE_CALL),
            valued("tool", "text", "31"),
            valued("assistant", "text", ANSWER),
        ],
        "tools": json.dumps([TOOL]),
    },
    "ms-swift": {
        "messages": [*OPENAI[:2], said("tool_call", BARE_CALL), said("tool_response", "31"), OPENAI[4]],
        "tools": json.dumps([TOOL]),
    },
    "ms-swift's other names": {
        "system_prompt": RULES,
        "conversations": turns(
            ("human", QUESTION), ("function_call", BARE_CALL), ("function_response", "31"), ("bot", ANSWER)
        ),
        "tools": [TOOL],
        "image": "python:3.12",
    },
    "tau2-bench": {"info": {"environment_info": TAU2_ENVIRONMENT}, "tasks": [], "simulations": [TAU2_SIMULATION]},
    "verifiers": {
        "example_id": 0,
        "prompt": OPENAI[:2],
        "completion": [said("assistant", "", tool_calls=[json.dumps(CALL)]), *OPENAI[3:]],
        "info": {"oai_tools": [TOOL]},
    },
    "verifiers' traces": trace(OPENAI, [None, 0, 1, 2, 3]),
}


def log_of(folder, *rows):
    path = folder / "log.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def exported(path, *flags, name="chats.jsonl"):
    output = path.parent / name
    main(["export", str(path), "--output", str(output), *flags])
    return [json.loads(line) for line in output.read_text(encoding="utf-8").split("\n")[:-1]]


def calls_in(messages):
    return [call["function"] for message in messages for call in message.get("tool_calls", ())]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_chat(tmp_path, shape):
    (chat,) = exported(log_of(tmp_path, SHAPES[shape]))
    messages = chat["messages"]
    assert [(one["role"], one["content"]) for one in messages] == [
        (one["role"], one["content"] or "") for one in OPENAI
    ]
    assert json.dumps(calls_in(messages)) == f"[{BARE_CALL}]"
    assert messages[3].get("tool_call_id") == messages[2]["tool_calls"][0].get("id")
    assert chat["tools"] == [TOOL]
    if shape.startswith(("Responses", "Anthropic")):
        assert messages[2]["reasoning_content"] == THOUGHT and "sealed" in json.dumps(messages[2])
    if shape in ("tau2-bench", "verifiers' traces"):
        assert chat["reward"] == 1


@pytest.mark.parametrize(
    "row",
    [
        {"query": "And now?", "response": "Late.", "history": [["When?", "Soon."]]},
        {"instruction": "And now?", "input": "", "output": "Late.", "history": [["When?", "Soon."]]},
        {"conversation": [{"human": "When?", "assistant": "Soon."}, {"human": "And now?", "assistant": "Late."}]},
        [said("user", "When?"), said("assistant", "Soon."), said("user", "And now?"), said("assistant", "Late.")],
    ],
)
def test_pairs_and_bare_lists_are_chats(tmp_path, row):
    for chat in [*exported(log_of(tmp_path, row)), *exported(log_of(tmp_path, row, row))]:
        assert [one["content"] for one in chat["messages"]] == ["When?", "Soon.", "And now?", "Late."]


def test_ms_swifts_words_and_calls_are_one_reply_unless_their_masks_differ(tmp_path):
    def replies(**mask):
        chat = [OPENAI[1], said("assistant", "I look.", **mask), *[said("tool_call", BARE_CALL)] * 2]
        messages = exported(log_of(tmp_path, {"messages": chat}))[0]["messages"][1:]
        return [(one["content"], len(one.get("tool_calls", ())), one.get("loss")) for one in messages]

    assert replies() == [("I look.", 2, None)]
    assert replies(loss=False) == [("I look.", 0, False), ("", 2, None)]


def test_a_reply_that_is_labelled_as_bad_is_masked(tmp_path):
    chats = exported(log_of(tmp_path, *({"messages": OPENAI, "label": label} for label in (True, False))))
    assert [chat["messages"][-1].get("weight") for chat in chats] == [None, 0]


def test_a_chat_that_was_not_judged_is_not_taken_for_a_failure(tmp_path):
    path = log_of(tmp_path, *({"messages": OPENAI, "reward": reward} for reward in (1, 1, None, math.nan)))
    assert [chat["reward"] for chat in exported(path)] == [1, 1, None, None]
    assert not any(assign_credit(load_rollouts(path))["advantage"])


def test_tau2_benchs_greeting_is_not_the_agents_and_a_step_limit_is_no_ending(tmp_path):
    messages = [said("assistant", "Hi!"), *TAU2_SIMULATION["messages"]]
    simulation = TAU2_SIMULATION | {"messages": messages, "termination_reason": "max_steps"}
    path = tmp_path / "results.json"
    path.write_text(json.dumps(SHAPES["tau2-bench"] | {"simulations": [simulation] * 2}, indent=2))
    episodes = episodes_from_rollouts(load_rollouts(path))
    assert [(one.group, len(one.steps), one.steps[-1].truncated) for one in episodes] == [("7", 2, True)] * 2


def test_a_completion_that_is_named_as_the_chat_keeps_its_prompt(tmp_path):
    (chat,) = exported(log_of(tmp_path, SHAPES["verifiers"]), "--column", "messages=completion")
    assert chat["messages"][:2] == OPENAI[:2]


def test_a_history_that_the_agent_rewrote_is_a_conversation_of_its_own(tmp_path):
    messages = [*OPENAI, said("user", "In short: 31."), said("assistant", "Noted.")]
    path = log_of(tmp_path, trace(messages, [None, 0, 1, 2, 3, 0, 5]))
    (episode,) = episodes_from_rollouts(load_rollouts(path))
    assert [len(step.decision.chat.messages) for step in episode.steps] == [2, 4, 2]
    assert [[one["content"] for one in chat["messages"]] for chat in exported(path)] == [
        [RULES, QUESTION, "", "31", ANSWER],
        [RULES, "In short: 31.", "Noted."],
    ]


def test_what_verifiers_does_not_train_on_is_masked(tmp_path):
    def weights(row):
        chats = exported(log_of(tmp_path, row))
        return [[one.get("weight", 1) for one in chat["messages"] if one["role"] == "assistant"] for chat in chats]

    fixed = trace(OPENAI, [None, 0, 1, 2, 3])
    fixed["traces"][0]["agent"]["trainable"] = False
    assert weights(fixed) == [[0, 0]]

    summaries = [said("assistant", "Bees."), said("assistant", "Hive 3 is to be weighed.")]
    row = trace([OPENAI[1], *summaries, said("user", "Weigh hive 3."), OPENAI[4]], [None, 0, 0, None, 3])
    nodes = row["traces"][0]["nodes"]
    for node in nodes[1:3]:
        node["semantic_parents"] = [{"node": 0, "type": "compaction_attempt"}]
    nodes[4]["semantic_parents"] = [{"node": 2, "type": "compaction"}]
    assert weights(row) == [[0], [1], [1]]


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_trace_whose_last_reply_was_cut_off_is_truncated(tmp_path, reason):
    row = trace(OPENAI, [None, 0, 1, 2, 3])
    row["traces"][0]["calls"] = [{"finish_reason": reason}, {"error": {"type": "Timeout"}}]
    assert list(load_rollouts(log_of(tmp_path, row))["truncated"]) == [False, reason == "length"]


@pytest.mark.parametrize("info", [{"oai_tools": [TOOL | {"strict": None}] * 3}, {"scores": [None] * 3}])
def test_a_field_that_is_always_null_in_a_list_comes_through_credit(tmp_path, info):
    path = log_of(tmp_path, *[SHAPES["verifiers"] | {"info": info}] * 2)
    main(["credit", str(path), "--output", str(tmp_path / "credit.parquet")])
    assert pq.read_table(tmp_path / "credit.parquet")["info"].to_pylist() == [info] * 4


@pytest.mark.parametrize("columns", [{}, dict(group="input", observation="input", action="output", reward="score")])
def test_each_line_of_verls_dump_is_an_episode(tmp_path, columns):
    rows = [{"input": "Two and two?", "output": str(n), "score": float(n == 4), "step": 20} for n in (4, 5)]
    episodes = episodes_from_rollouts(load_rollouts(log_of(tmp_path, *rows), columns=columns))
    assert [(one.steps[0].action, one.total_reward) for one in episodes] == [("4", 1), ("5", 0)]
    assert episodes[0].group == episodes[1].group


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (said("narrator", "Meanwhile."), "its role is 'narrator'"),
        (said("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), "never fetched or opened"),
        (said("tool", [*text("A frame:"), {"type": "image", "source": {}}]), "block has no image"),
        (said("assistant", [{"type": "server_tool_use", "name": "search"}]), "'server_tool_use'"),
        (said("user", [{"type": "text", "body": "Hello."}]), "without a `text`"),
        (said("user", {"question": "Why?"}), "neither text nor a block"),
        ({"role": "model", "parts": [{"text": "Hello."}]}, "no `content`. Its keys are: role, parts"),
        (said("assistant", "", tool_calls=[{"function": {"arguments": "{}"}}]), "has no `name`"),
        (said("assistant", "", tool_calls=[{"name": "weigh", "params": ARGUMENTS}]), "has the keys params"),
        (said("assistant", "", tool_calls=[{"name": "weigh", "arguments": [3]}]), "must be an object"),
        (said("assistant", "", tool_calls=["weigh(3)"]), "is not an object"),
        (said("assistant", "Fine.", weight="no"), "`weight` is 'no'"),
        (said("user", "", tool_calls=[CALL]), "its role is 'user'"),
        ({"type": "web_search_call", "id": "w"}, "'web_search_call'"),
        ("Hello.", "is not an object"),
        (said("assistant", "", tool_calls=[CALL | {"namespace": "north"}]), "`namespace`"),
        (ITEMS[2] | {"namespace": "north"}, "`namespace`"),
        (said("assistant", [{"type": "tool_use", "name": "weigh", "toolset_name": "north"}]), "`namespace`"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place_and_cause(tmp_path, message, cause):
    path = log_of(tmp_path, SHAPES["OpenAI"], {"messages": [OPENAI[1], message, OPENAI[4]]})
    with pytest.raises(ValueError, match=r"log\.jsonl, line 2, message 1: ") as caught:
        load_rollouts(path)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"tools": ["weigh"]}, "the tool 'weigh'"),
        ({"tools": "weigh, count"}, "`tools` is"),
        ({"messages": OPENAI[:4], "chosen": OPENAI[4], "rejected": OPENAI[2]}, "`chosen`"),
        ({"images": ["a.png"]}, "`images`"),
        ({"messages": json.dumps(OPENAI)[:-9]}, "`messages` is not valid JSON"),
        ({"messages": None, "input": ITEMS, "previous_response_id": "r"}, "previous_response_id"),
        ({"messages": None, "input": ITEMS, "conversation": {"id": "conv_1"}}, "`conversation` on the server"),
        ({"messages": [said("user", "<image>Whose bee?"), OPENAI[4]], "image": "a.png"}, "`image`"),
        ({"tools": [{"type": "namespace", "name": "north", "tools": [FUNCTION]}]}, "`namespace`"),
        ({"messages": OPENAI[:4], "response": {"body": "event: message_start\ndata: {}"}}, "stream of events"),
        ({"messages": OPENAI[:4], "response": [{"object": "chat.completion.chunk"}]}, "stream of events"),
        ({"messages": None, "simulation_index": [{"id": "s"}]}, "only lists the simulations"),
        ({"messages": OPENAI[:2]}, "No message is the assistant's"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused(tmp_path, columns, cause):
    with pytest.raises(ValueError, match=f"line 1.*{cause}"):
        load_rollouts(log_of(tmp_path, SHAPES["OpenAI"] | columns))


def test_a_models_broken_call_stays_a_call_and_a_crashed_rollout_is_named(tmp_path, caplog):
    broken = said("assistant", "", tool_calls=[{"function": {"name": "weigh", "arguments": '{"hive": '}}])
    path = log_of(tmp_path, {"messages": [OPENAI[1], broken]}, SHAPES["verifiers"] | {"completion": []})
    assert calls_in(exported(path)[0]["messages"]) == [broken["tool_calls"][0]["function"]]
    assert list(load_rollouts(path)["well_formed"]) == [False]
    assert f"malformed. ({path}, line 1)" in caplog.text and f"left out. ({path}, line 2)" in caplog.text


@pytest.mark.parametrize("way", ["Dataset", "Parquet", "JSON of a Dataset"])
def test_arrow_does_not_give_a_call_the_arguments_of_other_calls(tmp_path, way):
    smoke = {"name": "smoke", "parameters": {"type": "object", "properties": {"puffs": {"type": "integer"}}}}
    functions = [{"name": "weigh", "arguments": ARGUMENTS}, {"name": "smoke", "arguments": {"puffs": 2}}]
    tools = [TOOL, {"type": "function", "function": smoke}]
    chats = [[OPENAI[1], said("assistant", "", tool_calls=[{"function": one}])] for one in functions]
    rows = Dataset.from_list([{"messages": chat, "tools": tools} for chat in chats])
    if way == "Parquet":
        pq.write_table(rows.data.table, tmp_path / "log.parquet")
        rows = load_rollouts(tmp_path / "log.parquet")
    elif way != "Dataset":
        rows = load_rollouts(log_of(tmp_path, *rows))
    decisions = [episode.steps[0].decision for episode in episodes_from_rollouts(rows)]
    assert calls_in(one.message for one in decisions) == functions
    assert list(decisions[0].chat.tools) == tools


TEXTS = [
    *(
        "",
        " ",
        "ok",
        "ok",
        " padded \n",
        "zwei\nZeilen ü\r\n",
        "\u2028🐝\x00",
        "<|im_end|>",
        "Action: go",
        "null",
        "[1, 2]",
    ),
    *('{"answer": "Paris"}', BARE_CALL, "weigh(hive=3)", "<think>Hm.</think>Yes.", "Write <tool_call> first."),
    f"Like so: <tool_call>{BARE_CALL}</tool_call> and no other way.",
]
VALUES = [*TEXTS, 1, 1.0, True, None, 0.1 + 0.2, 2**70, [], {}, {"b": [None, {"z": 1, "a": 2}], "a": ""}]


def generated_chat(rng):
    def reply():
        message = said("assistant", rng.choice(TEXTS))
        for key, value in [("weight", 0), ("loss", True), ("reasoning_content", rng.choice(TEXTS)), ("tokens", 7)]:
            if rng.random() < 0.2:
                message[key] = value
        return message

    chat = [said(rng.choice(["system", "developer"]), rng.choice(TEXTS)) for _ in range(rng.randrange(3))]
    for number in range(rng.randrange(12)):
        kind = rng.choice(["user", "user", "reply", "calls", "calls", "system"])
        if kind != "calls":
            chat.append(reply() if kind == "reply" else said(kind, rng.choice(TEXTS)))
            continue
        calls = []
        for place in range(rng.randint(1, 3)):
            arguments = {name: rng.choice(VALUES) for name in rng.sample("xyzé", rng.randrange(4))}
            function = {"name": rng.choice(["count", "smoke"]), "arguments": arguments}
            calls.append({"id": f"call_{number}_{place}", "type": "function", "function": function})
        chat.append(reply() | {"tool_calls": calls})
        answered = rng.sample(calls, rng.randint(0, len(calls)))
        chat += [said("tool", rng.choice(TEXTS), tool_call_id=call["id"]) for call in answered]
    chat.insert(rng.choice([len(chat), next((n for n, one in enumerate(chat) if one["role"] == "user"), 0)]), reply())
    return {"messages": chat, "tools": rng.choice([None, [TOOL]])}


@pytest.mark.parametrize("seed", range(3))
def test_generated_chats_come_through_import_storage_and_export_unchanged(tmp_path, seed):
    rng = random.Random(seed)
    chats = [generated_chat(rng) for _ in range(60)]
    path = log_of(tmp_path, *(chat | {"group": 0} for chat in chats))

    def assert_unchanged(source):
        # As text, since dicts are equal in any order, and 1 equals True.
        back = [json.dumps([row["messages"], row["tools"]]) for row in exported(source)]
        assert back == [json.dumps([chat["messages"], chat["tools"]]) for chat in chats]

    assert_unchanged(path)
    main(["credit", str(path), "--output", str(tmp_path / "credit.parquet")])
    assert_unchanged(tmp_path / "credit.parquet")
    write_episodes(tmp_path / "stored.parquet", 0, episodes_from_rollouts(load_rollouts(path)), {})
    assert_unchanged(tmp_path / "stored.parquet")
    main(["export", str(path), "--output", str(tmp_path / "exported.parquet")])
    assert_unchanged(tmp_path / "exported.parquet")


@pytest.mark.parametrize("keeps", [None, 10], ids=["grows", "is trimmed"])
def test_what_is_stored_grows_with_the_steps_and_not_with_their_square(keeps):
    def size(steps):
        chat = [OPENAI[0], *[said("user", "Again, and again. " * 9), said("assistant", "Yes.")] * steps]
        (episode,) = episodes_from_rollouts([{"messages": chat, "reward": 1}])
        for step in episode.steps if keeps else ():
            given = step.decision.chat
            vars(step.decision)["chat"] = given._replace(messages=(given.messages[0], *given.messages[1:][-keeps:]))
        table = episode_table(0, [episode.__class__(0, 0, episode.steps)], {})
        (back,) = episodes_from_rollouts(table.to_pylist())
        assert conversations_of(back, True)[-1]["messages"] == conversations_of(episode, True)[-1]["messages"]
        assert [step.decision for step in back.steps] == [step.decision for step in episode.steps]
        return table.nbytes

    assert size(200) < 11 * size(20)


def test_a_damaged_reference_to_an_earlier_step_is_named(tmp_path):
    rows = load_rollouts(log_of(tmp_path, SHAPES["OpenAI"])).to_list()
    rows[1]["prompt_messages"] = "[[0, 0, 9]]"
    with pytest.raises(ValueError, match=r"Row 1: `prompt_messages` refers to \[0, 0, 9\]"):
        episodes_from_rollouts(rows)
