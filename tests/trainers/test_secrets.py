"""A made-up secret in every argument that can hold one reaches no file, no output and no upload."""

import gzip
import logging
import pickle
import zipfile
from dataclasses import dataclass, fields
from functools import partial
from io import BytesIO

import pyarrow.parquet as pq
import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from tests.tiny import make_trainer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, ShadowConfig, load_rollouts
from trl_agents.cli import main
from trl_agents.evaluation import Endpoint, evaluate
from trl_agents.objectives import Objective
from trl_agents.recipes import parse_recipe, train_and_report
from trl_agents.reflection import EndpointCritic
from trl_agents.trainers import safe_settings

SECRET = "MadeUpSecret"


class Remote(Corridor):
    def __init__(self, address, api_key):
        self.address = address
        self.api_key = api_key


@dataclass
class Paid(Objective):
    api_key: str

    def prepare(self, rollout):
        return [rollout.sample(rollout.steps[0])]

    def loss(self, batch):
        return -batch.logps.sum()


@dataclass
class OwnConfig(ShadowConfig):
    judge_key: str = ""


class Tracker(TrainerCallback):
    """Prints what the integrations of transformers send to their servers."""

    def on_train_begin(self, args, *_, **__):
        print(args.to_dict(), args.to_json_string(), args.to_sanitized_dict(), args, repr(args))


def judge(episodes, api_key):
    return [float(episode.index) for episode in episodes]


def credit(episodes, settings, api_key, client, password):
    return [float(episode.index) for episode in episodes for _ in episode.steps]


def prompt(situation, api_key):
    return situation.observation


def parser(reply, actions, api_key):
    return actions[0]


def sampler(tasks, results, count, rng, api_key):
    return [0] * count


def readable(name, content):
    """Several of the formats are compressed."""
    if name.endswith(".gz"):
        return gzip.decompress(content)
    if name.endswith(".parquet"):
        table = pq.read_table(BytesIO(content))
        return repr([table.to_pydict(), table.schema.metadata]).encode()
    if zipfile.is_zipfile(BytesIO(content)):
        archive = zipfile.ZipFile(BytesIO(content))
        return b"".join(map(archive.read, archive.namelist()))
    return content


@pytest.mark.parametrize("adapter", [None, LoraConfig(task_type="CAUSAL_LM")], ids=["whole", "adapter"])
def test_a_run_keeps_every_secret(hub, stub, tmp_path, saved_model, capfd, caplog, monkeypatch, adapter):
    caplog.set_level(logging.INFO, "trl_agents")
    monkeypatch.setenv("JUDGE_KEY", SECRET)
    address = stub.url.replace("://", f"://me:{SECRET}@")
    request = {"extra_headers": {"X-Key": SECRET}, "extra_query": {"key": SECRET}, "user": SECRET}
    factory = partial(Remote, address, api_key=SECRET)
    code = dict(prompt_builder=partial(prompt, api_key=SECRET), action_parser=partial(parser, api_key=SECRET))
    judges = partial(judge, api_key=SECRET)

    def trainer_with(rotated="", **settings):
        parts = dict(
            model=saved_model,
            peft_config=adapter,
            environment_factory=factory,
            reward_funcs=judges,
            objectives=[Paid(SECRET)],
            task_sampler=partial(sampler, api_key=SECRET),
            critic=EndpointCritic("critic", address, request_options=request),
            callbacks=[Tracker()],
            **code,
        )
        secrets = dict(
            hub_token=f"hf_{SECRET}",
            model_init_kwargs={"token": f"hf_{SECRET}", "proxies": {"https": address}},
            credit_method=partial(credit, password=SECRET),
            credit_options={"api_key": SECRET + rotated, "client": {"headers": [SECRET]}},
            optim_args=f"key={SECRET}",
        )
        pushing = dict(push_to_hub=True, hub_strategy="checkpoint", save_strategy="steps", save_steps=4)
        small = dict(action_mode="generate", max_episode_steps=2, log_completions=True)
        return make_trainer(tmp_path / "run", parts, **secrets | pushing | small | settings)

    trainer_with(max_rollouts=2, max_steps=5).train()
    trainer = trainer_with("-2", max_rollouts=2, resume_from_checkpoint=True)
    train_and_report(trainer, corridor_tasks([5]))
    assert "`credit_options` was" in caplog.text
    trainer.push_rollouts_to_hub("walks")
    trainer.args.model_init_kwargs["token"] += "!"
    with pytest.raises(ValueError, match="`model_init_kwargs` has been changed") as refusal:
        trainer.train()
    print(refusal.value, trainer.critic, load_rollouts(tmp_path / "run").info)

    loading = {"model_init_kwargs": {"token": f"hf_{SECRET}"}}
    print(
        evaluate(tmp_path / "run", factory, corridor_tasks([5]), tmp_path / "a", reward_funcs=judges, **code | loading)
    )
    print(Agent.from_pretrained(tmp_path / "run", **code | loading))
    endpoint = Endpoint("served", address, api_key_env="JUDGE_KEY", request_options=request)
    print(endpoint, evaluate(endpoint, factory, corridor_tasks([5]), tmp_path / "b", max_episode_steps=1))
    main(["compare", str(tmp_path / "a"), str(tmp_path / "b")])
    main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "curves.svg")])
    main(["view", str(tmp_path / "run"), "--output", str(tmp_path / "view.html")])

    written = [(str(path), path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()]
    assert any(name.endswith("last-checkpoint/training_args.bin") for name, _ in hub.uploaded)
    assert [name for name, content in written + hub.uploaded if SECRET.encode() in readable(name, content)] == []
    assert SECRET not in "".join(capfd.readouterr()) + caplog.text


def test_a_text_is_shown_and_saved_only_if_its_setting_is_listed_as_safe(tmp_path):
    config = OwnConfig(str(tmp_path))
    for setting in fields(config):
        if setting.name not in (*safe_settings._SAFE_SETTINGS, "parallelism_config"):
            setattr(config, setting.name, {"nested": [SECRET]} if "dict" in str(setting.type) else SECRET)
    args = config.copy_for_a_trainer()
    args.hf_deepspeed_config = {"comet": {"api_key": SECRET}}
    assert SECRET not in f"{config} {config!r} {args.to_dict()}" and SECRET.encode() not in pickle.dumps(args)


@pytest.mark.parametrize(
    "settings",
    [
        {"vllm_structured_outputs_regex": SECRET},
        {"generation_kwargs": {"key": SECRET}},
        {"credit_options": f'{{"api_key": "{SECRET}"'},
        {"credit_options": {"api_key": SECRET}},
    ],
)
def test_a_refusal_does_not_quote_a_secret(tmp_path, settings):
    with pytest.raises(ValueError) as refusal:
        ShadowConfig(str(tmp_path), **settings)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("flags", [["--model_init_kwargs", f'{{"token": {SECRET}}}'], ["--config", "broken.yaml"]])
def test_a_recipe_does_not_quote_a_secret_that_it_cannot_read(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.yaml").write_text(f'hub_token: "{SECRET}\n')
    with pytest.raises(ValueError, match="is not valid") as refusal:
        parse_recipe([ShadowConfig], {"output_dir": "out"}, {"output_dir": "out"}, flags)
    assert SECRET not in str(refusal.value)
