"""Trainers, agents and back ends on models that see."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.chats import dictating
from tests.sighted import PictureCorridor, frame, make_seeing_trainer, plain_inputs, plain_logps, seeing_model
from tests.tiny import (
    PLAIN_SGD,
    assert_same_change,
    make_imitation_trainer,
    make_ppo_trainer,
    make_ricol_trainer,
    make_trainer,
    patchy_critic,
    tiny_model,
    tiny_tokenizer,
    weight_change,
    weights,
)
from tests.vllm_engine_stand_in import LLM, colocated
from tests.worlds import corridor_tasks
from trl_agents import Agent, ShadowConfig, ShadowTrainer, collect_episodes, episodes_from_rollouts, load_rollouts
from trl_agents._utils.images import read_image
from trl_agents.episodes import image_tokens, plain_ids
from trl_agents.evaluation import Endpoint, evaluate
from trl_agents.objectives import Objective
from trl_agents.reflection import EndpointCritic, LocalCritic
from trl_agents.reflection.requests import requests_for


class Recorder(Objective):
    """Keeps the episodes, and adds nothing to the loss."""

    def prepare(self, rollout):
        self.steps = rollout.steps
        return []

    def loss(self, batch):
        raise AssertionError


def pixels_of(block):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(block["image_url"]["url"].partition(",")[2]))))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("SmolVLM", {"action_mode": "generate"}),
        ("Qwen2.5-VL", {"train_vision_tower": True}),
        ("Gemma 3", {}),
    ],
)
def test_an_update_is_that_of_plain_forward_passes(tmp_path, family, settings):
    settings = PLAIN_SGD | {"updates_per_rollout": 1, "entropy_coef": 0.0, "use_adaptive_entropy": False} | settings
    recorder = Recorder()
    trainer = make_seeing_trainer(tmp_path, family, {"objectives": [recorder]}, **settings)
    change = weight_change(trainer)

    model, processor = seeing_model(family)
    losses = []
    for step, advantage in zip(recorder.steps, load_rollouts(tmp_path)["advantage"], strict=True):
        response = step.decision.response
        messages = step.decision.chat.messages
        if trainer.args.action_mode == "choose":
            totals = torch.stack(
                [plain_logps(model, processor, messages, one).sum() for one in response.query.replies]
            )
            losses.append(-advantage * (totals / trainer.args.temperature).log_softmax(0)[response.chosen, None])
        else:
            reply = response.query.replies[0]
            losses.append(-advantage * plain_logps(model, processor, messages, reply, trainer.args.temperature))
    torch.cat(losses).mean().backward()
    pairs = zip(model.parameters(), trainer.model.parameters(), strict=True)
    gradients = [one.grad if own.requires_grad and one.grad is not None else 0 * one for one, own in pairs]
    assert_same_change(change, -PLAIN_SGD["learning_rate"] * torch.cat([one.detach().flatten() for one in gradients]))
    tower = [parameter.requires_grad for name, parameter in trainer.model.named_parameters() if "vis" in name]
    assert set(tower) == {trainer.args.train_vision_tower}


@pytest.mark.parametrize("kind", ["lora", "ricol", "ppo", "imitation"])
def test_every_trainer_learns_and_its_frozen_tower_sees_each_image_once(tmp_path, kind):
    options = {"peft_config": LoraConfig(target_modules="all-linear")} if kind == "lora" else {}
    shown = collect_episodes("expert", PictureCorridor, corridor_tasks())
    make, settings = {
        "lora": (make_trainer, {"beta": 0.1}),
        "ricol": (lambda folder, **rest: make_ricol_trainer(folder, patchy_critic, **rest), {"teacher": "start"}),
        "ppo": (make_ppo_trainer, {"tasks_per_rollout": 3}),
        "imitation": (lambda folder, **rest: make_imitation_trainer(folder, shown, **rest), {}),
    }[kind]
    trainer = make_seeing_trainer(
        tmp_path, "Gemma 3", options, make, updates_per_rollout=1, max_rollouts=2, **settings
    )
    seen = []
    for model in filter(None, [trainer.model, trainer.ref_model]):
        (tower,) = [module for name, module in model.named_modules() if name.endswith("vision_tower")]
        tower.register_forward_pre_hook(lambda _, __, inputs: seen.extend(inputs["pixel_values"]), with_kwargs=True)
    assert weight_change(trainer).any()
    assert len(seen) == len({image.numpy().tobytes() for image in seen}) > 1


def test_a_run_resumes_in_the_middle_of_a_rollout_and_its_model_loads_anywhere(tmp_path):
    steady = dict(save_strategy="steps", updates_per_rollout=2, lr_scheduler_type="constant")

    def train(folder, **settings):
        trainer = make_seeing_trainer(tmp_path / folder, **steady | settings)
        trainer.train(resume_from_checkpoint=True)
        return trainer

    whole = train("whole")
    train("broken", max_steps=1)
    assert torch.equal(weights(train("broken").model), weights(whole.model))

    whole.save_model()
    (episode,) = Agent.from_pretrained(tmp_path / "whole").play(PictureCorridor, [{"length": 2}])
    decision = episode.steps[-1].decision
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "whole")
    processor = AutoProcessor.from_pretrained(tmp_path / "whole")
    replies = decision.response.query.replies
    totals = torch.stack([plain_logps(model, processor, decision.chat.messages, one).sum() for one in replies])
    assert decision.response.logps == pytest.approx((totals / 0.4).log_softmax(0).tolist(), abs=1e-3)


def test_an_adapter_keeps_its_processor_and_can_train_the_tower(tmp_path):
    for part in seeing_model():
        part.save_pretrained(tmp_path / "base")
    parts = {"model": str(tmp_path / "base"), "processing_class": None}
    parts["peft_config"] = LoraConfig(target_modules=["q_proj"])
    trainer = make_seeing_trainer(tmp_path / "out", trainer_options=parts, train_vision_tower=True, beta=0.1)
    trainer.train()
    trainer.save_model()
    assert any(weight.any() for name, weight in trainer.model.named_parameters() if "vision" in name and "_B" in name)
    (played,), _ = trainer.evaluate_episodes(corridor_tasks([2]))
    (again,) = Agent.from_pretrained(tmp_path / "out").play(PictureCorridor, corridor_tasks([2]))
    assert again.steps[0].decision.response.logps == pytest.approx(played.steps[0].decision.response.logps, abs=1e-3)


def photograph(side: int) -> list:
    """Take a photograph.

    Args:
        side: Of what.
    """
    return [{"type": "text", "text": "Here: "}, {"type": "image", "image": Image.fromarray(frame(side))}]


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen3-VL"])
def test_a_tasks_image_and_those_of_tool_results_reach_the_model_and_the_reward_function(tmp_path, family):
    model, processor = seeing_model(family)
    rows = Dataset.from_list([{"prompt": "What is <image> here?", "image": Image.fromarray(frame(0))}])
    judged = []

    def judge(prompts, completions, completion_ids, **_):
        judged.append((prompts[0], completions[0], completion_ids[0]))
        return list(map(float, range(len(prompts))))

    def write(prompt, _):
        calls = (json.dumps({"name": "photograph", "arguments": {"side": side}}) for side in (1, 2))
        return "Cats." if "Here: " in prompt else "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)

    recorder = Recorder()
    small = dict(num_generations=2, tasks_per_rollout=1, max_rollouts=1, use_cpu=True, use_adaptive_entropy=False)
    config = ShadowConfig(str(tmp_path), temperature=1.0, **small)
    parts = dict(tools=[photograph], reward_funcs=judge, processing_class=processor, objectives=[recorder])
    with dictating(processor.tokenizer, write):
        trainer = ShadowTrainer(model, config, rows, **parts)
        trainer.train()
    last = recorder.steps[1].decision
    expected = [read_image(frame(seed)) for seed in range(3)]
    assert [token.image for token in image_tokens(last.response.query.prompt)] == expected
    prompt, completion, ids = judged[0]
    assert (np.asarray(prompt[0]["content"][0]["image"]) == frame(0)).all() and min(ids) >= 0
    assert (np.asarray(completion[2]["content"][1]["image"]) == frame(2)).all()

    (stored, _) = episodes_from_rollouts(load_rollouts(tmp_path))
    assert stored.steps[1].decision.chat == last.chat and stored.goal_images == (expected[0],)
    again = trainer.player.mode.prompter(stored.situations(0, "tool", "transcript")[1])
    assert [token.image for token in image_tokens(again.ids)] == expected


def test_a_saved_template_keeps_images_where_it_joins_texts(tmp_path):
    model, processor = seeing_model("Gemma 3")
    config = ShadowConfig(str(tmp_path), use_cpu=True, temperature=1.0, use_adaptive_entropy=False)
    rows = Dataset.from_list([{"prompt": "Look."}])
    trainer = ShadowTrainer(model, config, rows, tools=[photograph], reward_funcs=len, processing_class=processor)
    image = read_image(frame(0))
    call = {"type": "function", "function": {"name": "photograph", "arguments": {"side": 1}}}
    messages = [
        {"role": "user", "content": f"Look.{image.mark}", "images": [image]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": f"Here: {image.mark}", "images": [image]},
    ]
    with trainer.saving_for_servers():
        served = plain_inputs(trainer.processing_class, messages)["input_ids"][0].tolist()
    assert served == plain_ids(trainer.player.mode.chat.encode_prompt(messages)[1])


@pytest.mark.parametrize("expands_alike", [True, False])
def test_vllm_gets_one_token_for_each_image(tmp_path, expands_alike):
    model, processor = seeing_model("Qwen2.5-VL")
    requests = []

    class SeeingLLM(LLM):
        def add_request(self, name, prompt, settings):
            requests.append(prompt)
            super().add_request(name, prompt, settings)
            text = processor.decode(prompt["prompt_token_ids"])
            images = [one if expands_alike else one.resize((40, 40)) for one in prompt["multi_modal_data"]["image"]]
            self.running[name].prompt_token_ids = processor(text=[text], images=images)["input_ids"][0]

    held = {name: weight.clone() for name, weight in model.named_parameters()}
    llm = SeeingLLM(lambda *_: ([40] * 6, [-5.0] * 6), held, processor.tokenizer, torch.float32)
    with colocated(llm):
        settings = dict(action_mode="generate", use_vllm=True, use_adaptive_entropy=False)
        trainer = make_seeing_trainer(tmp_path, "Qwen2.5-VL", **settings)
        if not expands_alike:
            with pytest.raises(ValueError, match="vLLM gives a prompt's images 25 tokens"):
                trainer.train()
            return
        trainer.train()
    for request in requests:
        assert request["prompt_token_ids"].count(processor.image_token_id) == len(request["multi_modal_data"]["image"])
    assert (
        np.asarray(requests[0]["multi_modal_data"]["image"][0]) == PictureCorridor().reset(length=2).images[0]
    ).all()


def test_an_endpoint_and_a_served_critic_get_the_frames(stub, tmp_path):
    stub.reply = lambda _: "<think>On.</think><action>go right</action>"
    first = PictureCorridor().reset(length=2).images[0]
    evaluation = evaluate(Endpoint("served", stub.url), PictureCorridor, corridor_tasks([2]), tmp_path)
    assert evaluation.success.value == 1
    assert (pixels_of(stub.seen[0][1]["messages"][-1]["content"][-1]) == first).all()

    episodes = episodes_from_rollouts(load_rollouts(tmp_path))
    EndpointCritic("served", stub.url)(requests_for(episodes, 0)[:1])
    blocks = [block for block in stub.seen[-1][1]["messages"][-1]["content"] if block["type"] == "image_url"]
    assert len(blocks) == 3 and (pixels_of(blocks[0]) == first).all()

    image = read_image(first)
    result = {"role": "tool", "tool_call_id": "a", "content": image.mark, "images": [image]}
    Endpoint("served", stub.url).complete([{"messages": [result]}])
    tool, user = stub.seen[-1][1]["messages"]
    assert isinstance(tool["content"], str) and (pixels_of(user["content"][-1]) == first).all()


def test_a_local_critic_sees_the_frames_or_says_that_it_cannot():
    requests = requests_for(episodes_from_rollouts(collect_episodes("expert", PictureCorridor, [{"length": 1}])), 0)
    model, processor = seeing_model("Gemma 3")
    passes = []
    model.model.vision_tower.register_forward_hook(lambda *_: passes.append(1))
    LocalCritic(model, processor, max_new_tokens=1)(requests)
    assert len(passes) == 2
    with pytest.raises(ValueError, match=r"has an image.*reads only text"):
        LocalCritic(tiny_model(), tiny_tokenizer(), max_new_tokens=1)(requests)


def test_what_cannot_take_an_image_refuses_it_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"has an image.*reads only text"):
        make_trainer(tmp_path, {"environment_factory": PictureCorridor}).train()
    model, processor = seeing_model()
    with pytest.raises(ValueError, match="pass its processor"):
        make_seeing_trainer(tmp_path / "a", trainer_options={"processing_class": processor.tokenizer}).train()
    with pytest.raises(ValueError, match="LlamaForCausalLM reads only text"):
        Agent(tiny_model(vocab_size=300), processor).play(PictureCorridor, [{"length": 1}])
    with pytest.raises(ValueError, match="`train_vision_tower` is set"):
        make_trainer(tmp_path, train_vision_tower=True)
    with pytest.raises(ValueError, match=r"`max_prompt_length` is 60.* 1 images of \d+ tokens"):
        Agent(model, processor, max_prompt_length=60).play(PictureCorridor, [{"length": 1}])


@pytest.mark.slow
def test_worker_processes_give_the_same_frames(tmp_path):
    for workers in (0, 1):
        make_seeing_trainer(tmp_path / str(workers), environment_workers=workers).train()
    assert load_rollouts(tmp_path / "0").to_dict() == load_rollouts(tmp_path / "1").to_dict()
