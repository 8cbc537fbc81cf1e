"""Presets on cards that are not there."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig
from trl import ModelConfig

from benchmarks import card_table
from tests.tiny import make_trainer, tiny_model
from tests.worlds import Corridor
from trl_agents import ShadowConfig
from trl_agents.models.memory import Shape, Workload, cache_bytes, cache_capacity, estimate, saved_bytes
from trl_agents.models.shapes import config_of
from trl_agents.recipes import parse_recipe, planning, presets, short_errors

PROJECT = Path(__file__).parents[1]
CONFIGS = sorted(PROJECT.glob("recipes/configs/*.yaml"))


@pytest.fixture(scope="module", autouse=True)
def each_model_is_measured_once():
    """Many plans are made for the same few models, and `Shape.of` builds all of a model's layers."""
    measure, shapes = Shape.of, {}

    def remembered(config, *options):
        if (key := config.to_json_string(use_diff=False)) not in shapes:
            shapes[key] = measure(config, *options)
        return shapes[key]

    with patch.object(Shape, "of", remembered):
        yield


@pytest.fixture(params=[False, True], ids=["own sampler", "vllm"])
def has_vllm(request, monkeypatch):
    monkeypatch.setattr(planning, "find_spec", lambda _: object() if request.param else None)
    return request.param


@pytest.fixture
def dry_run(monkeypatch, capsys):
    def run(script, *flags):
        monkeypatch.chdir(PROJECT)
        monkeypatch.setattr(sys, "argv", [script, *map(str, flags), "--dry_run"])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(script, run_name="__main__")
        return ending.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def on_cards(monkeypatch):
    def parse(gigabytes, *flags, bf16=True):
        monkeypatch.setattr(presets, "has_accelerator", lambda: True)
        monkeypatch.setattr(planning.Cards, "find", lambda **_: planning.Cards(gigabytes * 1e9, bf16=bf16))
        paper = runpy.run_path(str(PROJECT / "recipes/shadow_webshop.py"))["PAPER"]
        return parse_recipe((ShadowConfig, ModelConfig), paper, {}, list(map(str, flags)))

    return parse


def test_the_shapes_have_their_published_sizes():
    sizes = [Shape.of(config_of(f"Qwen/Qwen2.5-{name}-Instruct")).parameters for name in ("0.5B", "1.5B", "7B")]
    assert sizes == pytest.approx([0.49e9, 1.54e9, 7.61e9], rel=0.01)


def test_every_config_fits_cards_of_80_gb_as_its_header_launches_it(dry_run, has_vllm):
    for path in CONFIGS:
        launch = shlex.split(path.read_text().splitlines()[1].removeprefix("# accelerate launch"))
        start = next(place for place, word in enumerate(launch) if word.endswith(".py"))
        launcher = dict(zip(launch[:start:2], launch[1:start:2], strict=True))
        file = (PROJECT / launcher["--config_file"]).read_text()
        gpus = launcher.get("--num_processes") or re.search(r"num_processes: (\d+)", file)[1]
        cards = ["--gpu_memory", 80, "--gpus", gpus, "--zero_stage", re.search(r"zero_stage: (\d)", file)[1]]
        code, output = dry_run(*launch[start:], *cards)
        assert (code, launch[-1]) == (0, f"recipes/configs/{path.name}"), output
        assert "use_peft" not in output and ("use_vllm=True" in output) == has_vllm, output


def test_the_manual_has_the_planners_table_of_cards():
    assert card_table.table() in (PROJECT / "docs/gpus.md").read_text()


@pytest.mark.parametrize(("model", "gigabytes"), [("1.5B", 24), ("7B", 80)])
def test_the_plan_has_room_for_a_full_batch_of_an_evaluation(dry_run, model, gigabytes):
    """A rank has 32 episodes of a rollout, and up to `per_device_eval_batch_size` of an evaluation."""
    name = f"Qwen/Qwen2.5-{model}-Instruct"
    flags = f"--preset gpu --model_name_or_path {name} --gpu_memory {gigabytes} --gpus 4 --zero_stage 3 --use_vllm 0"
    code, output = dry_run("recipes/shadow_alfworld.py", *flags.split())
    replies = int(re.search(r"per_device_eval_batch_size=(\d+)", output)[1])
    planned = float(re.search(r"reply cache ([\d.]+)", output)[1])
    assert code == 0 and planned == pytest.approx(replies * 2560 * cache_bytes(config_of(name), 2) / 1e9, abs=0.06)
    assert dry_run("recipes/shadow_alfworld.py", *flags.split(), "--per_device_eval_batch_size", 128)[0] == 1


def test_vllm_gets_a_cache_for_usual_lengths_and_leaves_a_margin(dry_run, monkeypatch):
    monkeypatch.setattr(planning, "find_spec", lambda _: object())
    for gigabytes in (16, 24, 80):
        _, output = dry_run("recipes/shadow_alfworld.py", "--gpu_memory", gigabytes + 0.1)
        given = float(re.search(r"vllm_gpu_memory_utilization=([\d.]+\d)", output)[1]) * gigabytes
        # Its weights and its overhead take 5.6 GB, and 128 replies of 1,280 tokens 4.7.
        assert 6 < given < 11.2
        assert float(re.search(r"The peak is ([\d.]+)", output)[1]) < 0.86 * gigabytes


def test_a_large_card_gets_faster_updates_unless_the_user_has_chosen(on_cards):
    checkpointing = next(name for name in planning.CHECKPOINTING_OPTIONS if hasattr(ShadowConfig, name))

    def update_settings(*arguments):
        config, _ = on_cards(*arguments)
        return config.max_packed_tokens, config.per_device_train_batch_size, getattr(config, checkpointing)

    assert update_settings(141) == (16384, 64, False)
    assert update_settings(141, "--max_packed_tokens", 1000) == (1000, None, False)
    assert update_settings(141, f"--{checkpointing}", "--per_device_train_batch_size", 3) == (16384, 3, True)


@pytest.mark.parametrize("flags", ["--gpu_memory 16", "--gpu_memory 141 --attn_implementation eager"])
def test_activations_are_not_kept_where_they_might_not_fit(dry_run, flags):
    code, output = dry_run("recipes/shadow_alfworld.py", *flags.split())
    assert code == 0 and "checkpointing" not in output


def test_a_model_with_capped_logits_or_recurrent_layers_is_not_plain():
    sizes = dict(num_hidden_layers=4, hidden_size=32, intermediate_size=32, vocab_size=32, pad_token_id=0)
    kinds = ("llama", "gemma2", "qwen3_next")
    assert [Shape.of(AutoConfig.for_model(kind, **sizes)).is_plain for kind in kinds] == [True, False, False]


def test_a_dry_run_estimates_the_time(dry_run):
    def hours(*flags):
        _, output = dry_run("recipes/shadow_alfworld.py", "--gpu_memory", 80, *flags)
        return float(re.search(r"Estimated time.* ([\d.]+) h for the run", output)[1])

    usual = hours()
    assert hours("--max_rollouts", 300) == pytest.approx(2 * usual, abs=0.2)
    assert hours("--gpus", 2) < usual < hours("--num_iterations", 2)


@pytest.mark.parametrize(("dtype", "lora"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)])
def test_a_layer_keeps_about_what_is_planned_for_its_backward_pass(dtype, lora):
    model = tiny_model("qwen2", hidden_size=64, intermediate_size=352).to(dtype)
    layer = model.model.layers[1]
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    layer.register_forward_pre_hook(lambda *_: hooks.__enter__())
    layer.register_forward_hook(lambda *_: hooks.__exit__())

    def bytes_for(tokens):
        kept.clear()
        with torch.autocast("cpu"):
            model(input_ids=torch.ones(1, tokens, dtype=torch.long), use_cache=False)
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    assert 0.8 < (bytes_for(16) - bytes_for(8)) / 8 / saved_bytes(model.config, 2) < 1.01


def test_weights_that_are_loaded_in_bf16_are_trained_in_fp32():
    shape = Shape.of(config_of("Qwen/Qwen2.5-0.5B-Instruct"))
    held = estimate(shape, Workload(weight_bytes=2, half=True)).held
    assert (held["weights"], held["optimizer"]) == (4 * shape.parameters, 8 * shape.parameters)


def test_a_7b_model_does_not_fit_two_cards_and_a_named_preset_is_not_turned_into_lora(dry_run):
    flags = shlex.split("--config recipes/configs/alfworld_7b_shadow.yaml --gpu_memory 80 --gpus 2 --zero_stage 3")
    code, output = dry_run("recipes/shadow_alfworld.py", *flags)
    assert code == 1 and "does not fit 2 GPUs of 80 GB, ZeRO-3" in output and "its own weights" in output
    assert all(
        part in output for part in ("weights", "optimizer", "reference", "gathered copy", "activations", "cache")
    )
    assert dry_run("recipes/shadow_alfworld.py", *flags, "--use_peft")[0] == 0


def test_the_recipe_for_pictures_fits_a_small_card_and_a_large_one(dry_run):
    for gigabytes in (24, 80):
        code, output = dry_run("recipes/shadow_babyai_pixels.py", "--gpu_memory", gigabytes)
        assert code == 0, output


@pytest.mark.parametrize("recipe", ["shadow_webshop", "shadow_alfworld", "shadow_babyai", "ricol_alfworld"])
def test_a_bare_recipe_fits_each_usual_card(dry_run, has_vllm, recipe):
    for gigabytes in (16, 24, 40, 80):
        code, output = dry_run(f"recipes/{recipe}.py", "--gpu_memory", gigabytes)
        assert code == 0 and ("fp16=True" in output) == (gigabytes == 16), output
        assert gigabytes == 40 or ("use_peft=True" in output) == (gigabytes < 40), output


def test_a_real_run_gets_the_changes_and_is_told_of_them(on_cards, has_vllm, capsys):
    config, model = on_cards(24)
    assert (model.use_peft, model.lora_target_modules, model.dtype) == (True, "all-linear", "bfloat16")
    assert (config.learning_rate, config.beta, config.use_vllm, config.eval_strategy) == (3e-6, 0, has_vllm, "steps")
    said = capsys.readouterr().out
    assert "For 1 GPU of 24 GB, these differ" in said and ("vLLM is not installed" in said) != has_vllm
    assert on_cards(16, bf16=False)[1].dtype == on_cards(80, "--use_peft", bf16=False)[1].dtype == "float16"


def test_what_the_user_sets_is_kept_even_if_it_may_not_fit(on_cards, has_vllm, capsys):
    config, model = on_cards(
        24, *shlex.split("--use_peft false --use_vllm false --max_packed_tokens 9000 --eval_strategy no")
    )
    assert (model.use_peft, config.use_vllm, config.max_packed_tokens) == (False, False, 9000)
    assert "does not fit 1 GPU of 24 GB" in capsys.readouterr().out


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_keeps_what_it_trained_on_any_card(on_cards, tmp_path, saved_model, lora):
    options = {"model": saved_model, "peft_config": LoraConfig(task_type="CAUSAL_LM") if lora else None}
    make_trainer(tmp_path, options, save_strategy="steps").train()
    _, model = on_cards(80 if lora else 24, "--output_dir", tmp_path, "--resume_from_checkpoint", True)
    assert (model.use_peft, model.dtype) == (lora, "float32")
    assert sorted(model.lora_target_modules or []) == ["q_proj", "v_proj"] * lora


def test_vllm_is_planned_only_where_it_can_run(dry_run, on_cards, monkeypatch):
    monkeypatch.setattr(planning, "find_spec", lambda _: object())
    code, output = dry_run(
        "recipes/shadow_webshop.py", "--gpu_memory", 80, "--vllm_gpu_memory_utilization", 0.03, "--use_vllm"
    )
    assert code == 1 and "does not fit `vllm_gpu_memory_utilization`" in output
    assert not on_cards(80, "--use_peft", "--load_in_8bit")[0].use_vllm and not on_cards(32, bf16=False)[0].use_vllm


def test_a_deepspeed_file_decides_the_sharding(tmp_path):
    (path := tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}'
    )
    assert str(planning.Cards.find(80, 8, None, str(path))) == "8 GPUs of 80 GB, ZeRO-3 with offload"


def test_the_prefix_cache_is_bounded_in_bytes():
    config = config_of("meta-llama/Llama-3.1-8B-Instruct")
    assert cache_bytes(config, 2) == 131_072
    assert cache_capacity(config, 2, 8192, 24e9) * 131_072 == pytest.approx(1.2e9, rel=0.01)


def test_running_out_of_memory_brings_advice(tmp_path):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = make_trainer(tmp_path, {"environment_factory": Corridor})
    trainer.objectives[0].loss = full
    with pytest.raises(torch.OutOfMemoryError, match="max_packed_tokens"):
        trainer.train()
    with pytest.raises(SystemExit, match=r"(?s)CUDA out of memory.*--dry_run"), short_errors():
        full()


@pytest.mark.parametrize(
    ("target", "number", "requeued"),
    [("step", signal.SIGTERM, False), ("script", signal.SIGTERM, False), ("script", signal.SIGUSR1, True)],
    ids=["grace time", "cancelled", "time limit"],
)
def test_the_slurm_script_stops_its_ranks_and_requeues_at_the_time_limit(tmp_path, target, number, requeued):
    """With stand-ins for SLURM and the launcher."""
    rank = "trap 'echo saved >> log; exit' TERM; touch started; while :; do sleep 0.05; done"
    for name, body in {
        "accelerate": f'echo "$@" >> log; bash -c "{rank}"; true',
        "scontrol": 'echo "$@" >> log',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = dict(os.environ, PATH=f"{tmp_path}:{os.environ['PATH']}", SLURM_GPUS_ON_NODE="4", SLURM_JOB_ID="7")
    command = ["bash", PROJECT / "recipes/train.sbatch", "out", "recipe.py", "--seed", "1"]
    with subprocess.Popen(command, cwd=tmp_path, env=variables) as job:
        script = psutil.Process(job.pid)
        steps = []
        while not (steps and (tmp_path / "started").exists()):
            assert job.poll() is None
            time.sleep(0.02)
            steps = [one for one in script.children() if "kill -0" in str(one.cmdline()) and one.children()]
        (steps[0] if target == "step" else script).send_signal(number)
        job.wait(20)
    launched, *then = (tmp_path / "log").read_text().splitlines()
    assert "--num_processes 4" in launched
    assert launched.endswith("recipe.py --seed 1 --output_dir out --resume_from_checkpoint True")
    assert then == ["saved", *["requeue 7"] * requeued]
