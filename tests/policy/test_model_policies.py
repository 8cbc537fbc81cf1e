from collections import Counter

import pytest
import torch

from tests.tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer
from trl_agents import Situation
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import draw_indices, sample_replies
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.modes import make_mode
from trl_agents.policy.settings import ActingSettings

SITUATION = Situation("leave", "a room", ("go", "go on", "up"))
PROMPTS = [(1, 2, 3), (4,), (1, 2, 3), (5, 6, 7, 8, 9)]


def choosing(model, temperature):
    mode = make_mode(tiny_tokenizer(), (), ActingSettings(action_mode="choose"))
    runner = ModelRunner(512)
    runner.examine(tiny_model())
    with mode.policy(TransformersBackend(model, runner, 8), temperature) as policy:
        return policy


def sample(model, prompts, seeds, temperature=0.8):
    return sample_replies(model, prompts, seeds, temperature, 12, lambda tokens: tokens[-1] % 5 == 0)


def count_rows(model):
    rows = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    return rows


def test_draws_follow_the_distribution():
    logps = torch.tensor([0.6, 0.3, 0.1]).log().expand(3000, 3)
    drawn = Counter(draw_indices(logps, [torch.Generator().manual_seed(i) for i in range(3000)], False).tolist())
    assert [drawn[i] / 3000 for i in range(3)] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


def test_a_reply_depends_on_its_seed_and_not_on_its_batch():
    model = tiny_model()
    together = sample(model, PROMPTS, range(4))
    alone = [sample(model, [prompt], [seed])[0] for seed, prompt in enumerate(PROMPTS)]
    assert [draw.query for draw in together] == [draw.query for draw in alone]
    assert together[0].query != together[2].query


def test_sampled_log_probabilities_are_the_models():
    model = tiny_model()
    for draw in sample(model, PROMPTS, range(4)):
        prompt, (reply,) = draw.query.prompt, draw.query.replies
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 0.8).log_softmax(-1)[range(len(reply)), reply]
        assert draw.logps == pytest.approx(expected.tolist(), abs=1e-4)


def test_identical_prompts_are_prefilled_once_and_finished_replies_leave():
    model = tiny_model()
    rows = count_rows(model)
    lengths = [len(draw.logps) for draw in sample(model, PROMPTS, range(4))]
    assert len(set(lengths)) > 1
    assert rows == [3] + [sum(length > i for length in lengths) for i in range(1, max(lengths))]


def test_temperature_zero_is_transformers_greedy_search():
    model = tiny_model()
    (reply,) = sample(model, PROMPTS[:1], [0], temperature=0)[0].query.replies
    expected = model.generate(torch.tensor(PROMPTS[:1]), do_sample=False, max_new_tokens=len(reply))
    assert list(reply) == expected[0, 3:].tolist()


def test_choose_is_a_softmax_over_summed_log_probabilities_with_the_end_marker():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    (decision,) = choosing(model, 9.0)([SITUATION], [0])
    start, sums = len(tokenizer.encode(decision.prompt)), []
    for action in SITUATION.actions:
        ids = torch.tensor(tokenizer.encode(f"{decision.prompt}{action}<|end|>"))
        logps = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        sums.append(logps[start - 1 :].sum())
    assert decision.response.logps == pytest.approx((torch.stack(sums) / 9).log_softmax(0).tolist(), abs=1e-5)
    assert decision.action == SITUATION.actions[decision.response.chosen]


def test_choose_scores_a_prompt_once():
    model = tiny_model()
    rows, policy = count_rows(model), choosing(model, 30.0)
    decisions = policy([SITUATION] * 20, range(20)) + policy([SITUATION], [20])
    assert rows == [1]
    assert {decision.action for decision in decisions} == set(SITUATION.actions)


def test_choose_needs_actions():
    with pytest.raises(ValueError, match="lists no actions"):
        choosing(tiny_model(), 1.0)([Situation("leave", "a void")], [0])


@pytest.mark.parametrize(
    ("opening", "script", "completion", "action", "well_formed"),
    [
        ("", "<think>hm</think><action>Up</action> and more", "<think>hm</think><action>Up</action>", "up", True),
        ("<think>", "hm</think><action>go</action>", "hm</think><action>go</action>", "go", True),
        ("<think></think>", "<action>go</action>", "<action>go</action>", "go", True),
        ("", "no idea<|end|>go", "no idea", "", False),
    ],
)
def test_generate_stops_after_the_action_or_the_turn(opening, script, completion, action, well_formed):
    model, tokens = tiny_model(), iter(tiny_tokenizer().encode(script))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(tokens)), 99))
    template = CHAT_TEMPLATE.replace("assistant\n", f"assistant\n{opening}")
    backend = TransformersBackend(model, ModelRunner(share_prefixes=False))
    with make_mode(tiny_tokenizer(template), (), ActingSettings()).policy(backend, 1.0) as policy:
        (decision,) = policy([SITUATION], [0])
    assert (decision.completion, decision.action, decision.well_formed) == (completion, action, well_formed)
