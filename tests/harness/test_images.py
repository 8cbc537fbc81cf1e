"""An outside agent that sends images."""

import sys

import openai
import pytest
from datasets import Dataset
from PIL import Image

from tests.harness.playing import asking, episode_of
from tests.harness.test_training import harness_trainer
from tests.sighted import frame, seeing_model
from tests.test_images import url
from tests.tiny import weight_change
from trl_agents import episodes_from_rollouts, load_rollouts
from trl_agents._utils.images import read_image
from trl_agents.envs import Harness


def looker(base_url, api_key, seed):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    asked = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url(frame(seed))}}]}
    first = client.chat.completions.create(model="m", messages=[asked]).choices[0].message.content
    chat = [
        {"role": "user", "content": [{"type": "input_image", "image_url": url(frame(seed))}]},
        {"role": "assistant", "content": first},
        {"role": "user", "content": [{"type": "input_image", "image_url": url(frame(9))}]},
    ]
    return sum(client.responses.create(model="m", input=chat).output_text.encode()) % 2


def test_an_agents_images_are_trained_on_and_stored(tmp_path):
    model, processor = seeing_model("Gemma 3")
    seen = []
    model.model.vision_tower.register_forward_hook(lambda *_: seen.append(1))
    parts = {"model": model, "processing_class": processor, "train_dataset": Dataset.from_dict({"seed": [0, 1]})}
    assert weight_change(harness_trainer(tmp_path, looker, parts)).any()
    assert len(seen) == 3
    for episode in episodes_from_rollouts(load_rollouts(tmp_path)):
        first = read_image(frame(episode.task["seed"]))
        assert [step.images for step in episode.steps] == [(first,), (read_image(frame(9)),)]
        assert episode.steps[1].decision.chat.messages[0]["images"] == (first,)


def test_an_image_for_a_text_model_or_at_an_address_is_refused_to_the_agent():
    def agent(base_url, api_key):
        ask = asking(base_url, api_key)
        for place, cause in ((url(frame(0)), "reads only text"), ("https://example.invalid/a.png", "never fetched")):
            with pytest.raises(openai.BadRequestError, match=cause):
                ask({"role": "user", "content": [{"type": "image_url", "image_url": {"url": place}}]})
        return float(ask("Hello.") == "Fine.")

    assert episode_of(agent).total_reward == 1


def test_a_command_gets_a_tasks_image_as_a_data_url():
    program = """
import json, os, sys, urllib.request
image = json.load(sys.stdin)["image"]
body = json.dumps({"messages": [{"role": "user", "content": image}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
print(1)
"""
    episode = episode_of(Harness([sys.executable, "-c", program]), tasks=[{"image": Image.fromarray(frame(0))}])
    assert read_image(episode.steps[0].observation) == read_image(frame(0))
