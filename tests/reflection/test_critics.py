from dataclasses import replace

import pytest
import torch

from tests.reflection.examples import request, step
from tests.tiny import tiny_model, tiny_tokenizer
from trl_agents.reflection import LocalCritic, ScriptedCritic
from trl_agents.reflection.model_critic import CUT_OFF, ModelCritic
from trl_agents.reflection.requests import ask
from trl_agents.reflection.verdicts import agrees_with_expert, naming, verdict


class Canned(ModelCritic):
    def __init__(self, reply, style="name", lookahead=15):
        super().__init__(style, 100, lookahead)
        self.reply, self.chats = reply, []

    def replies(self, chats):
        self.chats += chats
        return [self.reply] * len(chats)


@pytest.mark.parametrize("style", ["name", "verdict"])
@pytest.mark.parametrize("accuracy", [1.0, 0.7, 0.0])
def test_the_scripted_critic_is_right_as_often_as_asked(style, accuracy):
    requests = [request(seed, action=["wait", "go north"][seed % 2]) for seed in range(2000)]
    feedback = ScriptedCritic(accuracy, style)(requests)
    right = [agrees_with_expert(text, r.steps[0]) for text, r in zip(feedback, requests, strict=True)]
    assert sum(right) / 2000 == pytest.approx(accuracy, abs=0.03 if accuracy == 0.7 else 0)
    assert feedback[:50] == ScriptedCritic(accuracy, style)(requests[:50])


def test_the_two_styles_say_what_they_should():
    assert ScriptedCritic()([request()]) == [naming("go north")]
    critic = ScriptedCritic(style="verdict")
    assert critic([request(), request(action="go north")]) == [verdict("wait", False), verdict("go north", True)]
    assert critic([request(expert_action=None), request(expert_action="fly")]) == [None, None]


def test_feedback_in_other_words_is_not_judged():
    assert agrees_with_expert("Perhaps go north?", step()) is None
    assert agrees_with_expert(naming("go"), step()) is False


@pytest.mark.parametrize(
    ("style", "reply", "feedback"),
    [
        ("name", "It is shorter.\nBest action: go north", f"It is shorter.\n{naming('go north')}"),
        ("name", '**Best Action:** "Go".\r\nIt is near.', f"It is near.\n{naming('go')}"),
        ("name", "<think>Best action: go</think>Best action: wait", naming("wait")),
        ("name", "Hm. Best action: go\nNo. Best action: wait", f"Hm.\nNo.\n{naming('wait')}"),
        ("name", "Best action:\ngo north", naming("go north")),
        ("name", "Best action: go north, as it is near", f"go north, as it is near\n{naming('go north')}"),
        ("name", "Best action: go (the exit)", f"go (the exit)\n{naming('go')}"),
        ("name", "Best action: go south", None),
        ("name", f"Best action: go{CUT_OFF}", None),
        ("name", f"Best action: go\nIt is{CUT_OFF}", f"It is{CUT_OFF}\n{naming('go')}"),
        ("verdict", "Verdict: change the action", f"change the action\n{verdict('wait', False)}"),
        ("verdict", "Verdict: maintain, or change", None),
        ("name", "<think>Best action: go", None),
        ("name", "Best action: fly", None),
        ("name", "go north", None),
        ("verdict", "A dead end. Verdict: Change.", f"A dead end.\n{verdict('wait', False)}"),
        ("verdict", "Verdict: maintain or change", None),
    ],
)
def test_a_models_reply_is_used_only_if_it_concludes(style, reply, feedback):
    critic = Canned(reply, style)
    assert critic([request()]) == [feedback]
    assert (critic.last_problem is None) == (feedback is not None)


def test_a_model_critic_sees_the_future_and_the_hidden_state_but_no_expert():
    steps = [step(f"room {i}", expert_action="SECRET", privileged=f"the map\npose {i}", reward=i) for i in range(4)]
    critic = Canned("", lookahead=2)
    critic([replace(request(), steps=steps)] * 3)
    ((system, user),) = critic.chats
    assert "Be quick." in system["content"]
    text = user["content"]
    assert all(part in text for part in ("leave", "room 0", "pose 2", "(reward 2)", "go north", "did not reach"))
    assert text.count("the map") == 1 and "room 3" not in text and "SECRET" not in text


def test_the_local_critic_answers_in_batches_as_greedy_search_does():
    model, tokenizer = tiny_model(max_position_embeddings=100), tiny_tokenizer()
    chats = [[{"role": "user", "content": text}] for text in ("a long question", "b", "x" * 99, "one more")]
    critic = LocalCritic(model, tokenizer, max_new_tokens=8, batch_size=2)
    replies = critic.replies(chats)
    assert replies[2] is None and "do not fit" in critic.last_problem
    for i in (0, 1, 3):
        ids = tokenizer.apply_chat_template(chats[i], add_generation_prompt=True, return_dict=False)
        output = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
        assert replies[i] == tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True) + CUT_OFF


@pytest.mark.parametrize("answer", [["one"], "ab", None, [1, 2]])
def test_a_critics_wrong_answer_is_reported(answer):
    with pytest.raises(ValueError, match="The critic"):
        ask(lambda requests: answer, [request(), request()])
