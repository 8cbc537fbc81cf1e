from unittest.mock import patch

import pytest
import torch

from tests.sighted import frame, plain_inputs, plain_logps, seeing_model
from trl_agents.episodes import Query, plain_ids
from trl_agents.models import vision as vision_module
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import ReplyLimits
from trl_agents.models.vision import attach_processor
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.chat import ChatFormat
from trl_agents.storage.chats.messages import read_messages

SEEING = ["SmolVLM", "Qwen2.5-VL", "Gemma 3"]
SEEING += [pytest.param(family, marks=pytest.mark.slow) for family in ("Qwen3-VL", "Qwen3.5")]
REPLIES = ((40, 41, 42), (40, 43))


def chat_of(*parts):
    blocks = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return read_messages([{"role": "user", "content": blocks}])


def chats():
    """The same text with different images, images of several shapes and in either order, and text alone."""
    first = frame(0)
    second = frame(1)
    wide = frame(2, width=32)
    return [
        chat_of("Look.", first, "Well?"),
        chat_of("Look.", second, "Well?"),
        chat_of("Look.", first, "And:", wide),
        chat_of("Look.", wide, first),
        chat_of(first, first, "Twice. " * 45),
        chat_of("Look."),
    ]


@pytest.fixture(scope="module", params=SEEING)
def seeing(request):
    model, processor = seeing_model(request.param)
    attach_processor(model, processor)
    return model, processor, ChatFormat(processor)


def gradient(model, loss):
    parameters = list(model.parameters())
    parts = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return {name: part for (name, _), part in zip(model.named_parameters(), parts, strict=True)}


def test_prompts_have_the_ids_that_the_processor_gives_and_vllm_gets_those_of_the_template(seeing):
    _, processor, chat = seeing
    for messages in chats():
        text, ids = chat.encode_prompt(messages)
        assert plain_ids(ids) == plain_inputs(processor, messages)["input_ids"][0].tolist()
        for image in messages[0].get("images", ()):
            text = text.replace(image.mark, processor.image_token)
        assert chat.template.processing.unexpanded(ids) == processor.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("trains_tower", [False, True])
def test_scores_and_gradients_are_those_of_the_plain_forward_pass(seeing, trains_tower):
    model, processor, chat = seeing
    queries = [Query(chat.encode_prompt(messages)[1], REPLIES) for messages in chats()]
    plain = torch.cat([plain_logps(model, processor, messages, reply) for messages in chats() for reply in REPLIES])
    assert (plain[:5] - plain[5:10]).abs().max() > 1e-3
    expected = gradient(model, plain.sum())
    attach_processor(model, processor).is_trained = trains_tower
    for share_prefixes in (True, False):
        runner = ModelRunner(share_prefixes=share_prefixes)
        assert runner.examine(model).share_prefixes == (share_prefixes and model.config.model_type != "qwen3_5")
        logps = torch.cat([one.logps.flatten()[:5] for one in runner.score(model, queries)])
        torch.testing.assert_close(logps, plain, atol=2e-5, rtol=0)
        for name, found in gradient(model, logps.sum()).items():
            is_trained = trains_tower or not any(part in name for part in ("vis", "connector", "projector"))
            torch.testing.assert_close(found, expected[name] * is_trained, atol=3e-4, rtol=1e-3, msg=name)
    attach_processor(model, processor).is_trained = False


@pytest.mark.parametrize("allows_tree", [True, False])
def test_playing_gives_the_plain_result_through_every_cache(seeing, allows_tree, monkeypatch, caplog):
    model, processor, chat = seeing
    monkeypatch.setattr(attach_processor(model, processor), "allows_tree", allows_tree)
    backend = TransformersBackend(model, ModelRunner(), batch_size=4)
    assert ("Prefixes are not shared" in caplog.text) == (not allows_tree or model.config.model_type == "qwen3_5")
    prompts = [chat.encode_prompt(messages)[1] for messages in chats()]
    found = [backend.token_logps([Query(prompt, REPLIES)])[0][0] for prompt in prompts]
    responses = {}
    with backend.sampler(ReplyLimits(1.0, 3, lambda _: False)) as sampler:
        for key, prompt in enumerate(prompts):
            sampler.add(key, prompt, key)
        while len(responses) < len(prompts):
            responses |= sampler.advance()
    with torch.no_grad():
        for key, messages in enumerate(chats()):
            assert found[key] == pytest.approx(plain_logps(model, processor, messages, REPLIES[0]).tolist(), abs=2e-5)
            sampled = plain_logps(model, processor, messages, responses[key].query.replies[0])
            assert responses[key].logps == pytest.approx(sampled.tolist(), abs=2e-5)


def test_a_sampled_placeholder_is_scored_as_it_was_sampled(seeing):
    model, _, chat = seeing
    placeholder = chat.template.processing.placeholder
    backend = TransformersBackend(model, ModelRunner())

    def draw(logits, *_):
        return torch.tensor([[placeholder, logits.log_softmax(-1)[0, placeholder]]])

    with (
        patch("trl_agents.models.decoding.draw_tokens", draw),
        patch("trl_agents.models.sampling.draw_tokens", draw),
        patch("trl_agents.models.runner.can_refill"),
        backend.sampler(ReplyLimits(1.0, 3, lambda _: False)) as sampler,
    ):
        sampler.add(0, chat.encode_prompt(chats()[0])[1], 0)
        (response,) = [one for _ in range(3) for one in sampler.advance().values()]
    assert response.query.replies == ((placeholder,) * 3,)
    scores = TransformersBackend(model, ModelRunner()).token_logps([response.query])
    assert scores[0][0] == pytest.approx(response.logps, abs=2e-5)


@pytest.mark.parametrize("room", [1, 1e9])
def test_neither_a_full_cache_nor_new_weights_of_the_tower_give_stale_features(monkeypatch, room):
    monkeypatch.setattr(vision_module, "CACHE_BYTES", room)
    model, processor = seeing_model()
    vision = attach_processor(model, processor)
    query = Query(ChatFormat(processor).encode_prompt(chats()[2])[1], REPLIES)
    TransformersBackend(model, ModelRunner()).token_logps([query])
    model.load_state_dict({name: 2 * weight for name, weight in model.state_dict().items()})
    (scores,) = TransformersBackend(model, ModelRunner()).token_logps([query])
    assert scores[0] == pytest.approx(plain_logps(model, processor, chats()[2], REPLIES[0]).tolist(), abs=1e-4)
    assert bool(vision._features) == (room > 1)
