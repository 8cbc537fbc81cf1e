"""A server knows only the saved tokenizer and the generation config."""

from functools import cache

import pytest
from transformers import AutoTokenizer, GenerationConfig

from tests.chats import dictating, shipped_tokenizer
from tests.tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer
from tests.trainers.test_tools import QWEN, SIX, played, tagged, tool_trainer
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.serving import served_tokenizer
from trl_agents.policy.settings import ActingSettings

WAY = {
    "way": {"type": "string", "description": "Wohin, 北 or <b>south</b>?"},
    "miles": {"type": "integer", "description": "."},
}
WALK = {"name": "walk", "description": "Walk.", "parameters": {"type": "object", "properties": WAY}}
TOOLS = [{"type": "function", "function": WALK}]
CALL = {"name": "walk", "arguments": {"way": "due 北", "miles": 3}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Get home."},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "c00000000", "type": "function", "function": CALL}]},
    {"role": "tool", "name": "walk", "tool_call_id": "c00000000", "content": "Home."},
]
IN_TOOL_MODE = ActingSettings(action_mode="tool", chat_template_kwargs={"enable_thinking": False})
# One of each kind: own tools, no system role, a clock, blocks, a closed thought, an answer's prefix, and so on.
KINDS = "qwen3 gemma gptoss llama3_2 idefics3 deepseekv3_v5 inkling muse_spark mistral lfm2_2_5"
every_template = pytest.mark.parametrize("name", KINDS.split())


@cache
def chat_and_served(name):
    chat = ChatFormat(shipped_tokenizer(name), settings=IN_TOOL_MODE)
    return chat, served_tokenizer(chat, calls_tools=True)


def prompt_of(tokenizer, messages, tools=TOOLS, **options):
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False, **options)


@every_template
def test_the_saved_template_writes_the_trainers_prompts(name):
    chat, served = chat_and_served(name)
    reloaded = ChatFormat(served, settings=IN_TOOL_MODE)
    for messages in (CHAT[:2], CHAT[1:2], CHAT):
        assert prompt_of(served, messages) == chat.encode_prompt(messages, TOOLS)[0]
        assert reloaded.encode_prompt(messages, TOOLS) == chat.encode_prompt(messages, TOOLS)
    assert served_tokenizer(reloaded, calls_tools=True).chat_template == served.chat_template
    assert served_tokenizer(reloaded, calls_tools=True).response_template == served.response_template


@every_template
def test_the_saved_parser_reads_the_calls_and_the_answers_that_were_taught(name):
    chat, served = chat_and_served(name)
    prompt = list(chat.encode_prompt(CHAT[:2], TOOLS)[1])
    call = served.parse_response(list(chat.encode_message(CHAT[2], TOOLS)), prefix=prompt, tools=TOOLS)
    assert [one["function"] for one in call["tool_calls"]] == [CALL]
    reply = chat.encode_message({"role": "assistant", "content": "At home."}, TOOLS)
    answer = served.parse_response(list(reply), prefix=prompt, tools=TOOLS)
    assert answer["content"].strip() == "At home." and not answer.get("tool_calls")


def test_several_calls_and_their_results_are_written_as_in_training():
    chat = ChatFormat(tiny_tokenizer(), settings=IN_TOOL_MODE)
    twice = {**CHAT[2], "content": "Both.", "tool_calls": CHAT[2]["tool_calls"] * 2}
    messages = [*CHAT[:2], twice, CHAT[3], CHAT[3], {"role": "user", "content": "Again."}]
    assert prompt_of(served_tokenizer(chat, calls_tools=True), messages) == chat.encode_prompt(messages, TOOLS)[0]


def test_a_request_can_still_change_an_option_of_the_template():
    served = chat_and_served("qwen3")[1]
    assert prompt_of(served, CHAT[:2]).endswith("</think>\n\n")
    assert prompt_of(served, CHAT[:2], enable_thinking=True).endswith("assistant\n")


def test_a_template_that_needs_nothing_is_saved_as_it_is():
    served = served_tokenizer(ChatFormat(tiny_tokenizer()), calls_tools=False)
    assert served.chat_template == CHAT_TEMPLATE and served.response_template is None


@pytest.mark.parametrize("tokenizer", [QWEN, tiny_tokenizer()], ids=["own format", "tags"])
def test_a_folder_and_its_checkpoints_prompt_as_the_trainer_did(tmp_path, tokenizer):
    own_template = tokenizer.chat_template
    trainer, (episode, *_) = played(tmp_path, lambda _: tagged(SIX), None, tokenizer, save_strategy="epoch")
    trainer.save_model()
    first = episode.steps[0].decision
    for folder in (tmp_path, *tmp_path.glob("checkpoint-*")):
        saved = AutoTokenizer.from_pretrained(folder)
        assert prompt_of(saved, [{"role": "user", "content": episode.goal}], list(episode.tools)) == first.prompt
        (call,) = saved.parse_response(first.completion, prefix=first.prompt)["tool_calls"]
        assert call["function"] == {"name": "add", "arguments": {"amount": 3, "times": 2}}
    assert trainer.processing_class is tokenizer
    assert tokenizer.chat_template == own_template and tokenizer.response_template is None


def test_a_server_samples_and_stops_as_evaluation_does(tmp_path):
    tokenizer = shipped_tokenizer("gptoss")
    model = tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    model.generation_config.update(do_sample=True, repetition_penalty=1.1, top_k=20)
    with dictating(tokenizer, lambda *_: ""):
        tool_trainer(tmp_path, {"model": model}, tokenizer, eval_temperature=0.3).save_model()
    saved = GenerationConfig.from_pretrained(tmp_path)
    assert (saved.do_sample, saved.temperature, saved.top_k, saved.repetition_penalty) == (True, 0.3, 0, None)
    assert tokenizer.convert_ids_to_tokens(saved.eos_token_id) == ["<|return|>", "<|call|>"]
