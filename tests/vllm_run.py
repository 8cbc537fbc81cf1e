"""A run with the real vLLM that writes what it saw.

python -m tests.vllm_run FOLDER full|lora[-unsynced|-evaluation|-small] [URL]
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer

from tests.ranks.launching import ON_GPU
from tests.tiny import scrambling_parser
from tests.worlds import Corridor, GuidedCorridor, corridor_tasks
from trl_agents import ImitationConfig, ImitationTrainer, ShadowConfig, ShadowTrainer, collect_episodes
from trl_agents.cli import main as command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def keep_weights_as_they_are(layer, remove_weight):
    """vLLM's CPU back end repacks weights as it loads them, and could then take no new ones."""
    layer.cpu_linear = torch.nn.functional.linear


def train_at_the_presets_rate(model):
    """100 updates of Adam, on gradients that are mostly noise, as a policy gradient's are."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-6, weight_decay=0.01)
    torch.manual_seed(0)
    signals = [torch.randn_like(parameter) for parameter in trained]
    for _ in range(100):
        for parameter, signal in zip(trained, signals, strict=True):
            parameter.grad = signal + 5 * torch.randn_like(signal)
        optimizer.step()


@torch.no_grad()
def adapter_changes(model):
    """What LoRA adds to each weight, by the weight's name in the base model."""
    layers = model.get_base_model().named_modules()
    return {f"{name}.weight": one.get_delta_weight("default") for name, one in layers if isinstance(one, LoraLayer)}


@torch.no_grad()
def share_that_arrived(changes, before, after):
    """The least-squares slope of the sampler's change on the wanted one, over all weights."""
    wanted = torch.cat([change.flatten() for change in changes.values()]).double()
    arrived = torch.cat([(after[name].float() - before[name].float()).flatten() for name in changes]).double()
    return float(arrived @ wanted / (wanted @ wanted))


def send_small_updates(folder, kind):
    """Read the weights back from vLLM. It fuses most projections, so those are compared that it keeps apart."""
    config = ShadowConfig(
        folder,
        use_vllm=True,
        vllm_gpu_memory_utilization=0.1,
        vllm_max_model_length=512,
        max_prompt_length=256,
        max_completion_length=8,
        model_init_kwargs={"dtype": "bfloat16"},
    )
    lora = LoraConfig(r=64, lora_alpha=64, target_modules=["o_proj", "down_proj"], task_type="CAUSAL_LM")
    trainer = ShadowTrainer(MODEL, config, corridor_tasks(), environment_factory=Corridor, peft_config=lora)
    served = trainer.vllm_generation.llm.llm_engine.model_executor.driver_worker.model_runner.model
    before = {name: weight.clone() for name, weight in served.named_parameters()}
    train_at_the_presets_rate(trainer.model)
    changes = adapter_changes(trainer.model)
    nearest = {name: (before[name] + change).bfloat16() for name, change in changes.items()}
    with trainer.player.vllm.loaded():
        shares = {"ours": share_that_arrived(changes, before, dict(served.named_parameters()))}
    shares["nearest"] = share_that_arrived(changes, before, nearest)
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "shares.json").write_text(json.dumps(shares))


def main(folder, kind, server=None):
    settings = dict(vllm_gpu_memory_utilization=0.1, vllm_max_model_length=512, vllm_enable_sleep_mode=ON_GPU)
    config = ShadowConfig(
        folder,
        use_vllm=True,
        **(dict(vllm_mode="server", vllm_server_base_url=server) if server else settings),
        **dict(tasks_per_rollout=1, num_generations=3, max_episode_steps=2, max_rollouts=2, updates_per_rollout=1),
        **dict(max_prompt_length=256, max_completion_length=8, logging_steps=1, save_strategy="no", entropy_coef=1.0),
        # Large enough for one update to change every reply.
        learning_rate=1e-2 if "lora" in kind else 5e-4,
    )
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if "lora" in kind else None
    options = dict(environment_factory=Corridor, action_parser=scrambling_parser, peft_config=lora)
    trainer = ShadowTrainer(MODEL, config, corridor_tasks(), **options)
    vllm, chat = trainer.player.vllm, trainer.player.mode.chat

    def ask(text):
        prompt = chat.encode_prompt([{"role": "user", "content": "Repeat it."}])[1] + chat.encode_reply(text)[:-1]
        with vllm.loaded(), vllm.sampler(trainer.player.mode.limits(0.0)) as sampler:
            sampler.add(0, prompt, 0)
            while not (ended := sampler.advance()):
                pass
        return chat.decode_reply(ended[0].query.replies[0])

    seen = {"caching": vllm.caches_prefixes(), "stopped": ask("<action>go</action> " * 6 + "<action>go")}
    trainer.train()
    with patch.object(trainer.vllm_generation, "sync_weights", wraps=trainer.vllm_generation.sync_weights) as sync:
        trainer.evaluate(corridor_tasks([2]))
    seen |= {"syncs": sync.call_count, "log": trainer.state.log_history}
    Path(folder, f"seen-{trainer.accelerator.process_index}.json").write_text(json.dumps(seen))


def evaluate_saved_agent(folder, kind):
    """A few updates teach it one reply, which is then so likely that rounding cannot change it."""
    shown = collect_episodes("expert", GuidedCorridor, corridor_tasks([1]))
    settings = dict(reply_template="<think>Hm.</think><action>{action}</action>", tasks_per_rollout=1, max_rollouts=10)
    rate, lora = (
        (3e-3, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")) if "lora" in kind else (2e-4, None)
    )
    config = ImitationConfig(
        f"{folder}/agent", learning_rate=rate, prompt_style="brief", save_strategy="no", **settings
    )
    trainer = ImitationTrainer(MODEL, config, demonstrations=shown, peft_config=lora)
    trainer.train()
    trainer.save_model()
    Path(folder, "tasks.jsonl").write_text('{"length": 1}')
    flags = f"eval tests.worlds:Corridor --tasks {folder}/tasks.jsonl --eval_temperature 0 --max_episode_steps 1"
    flags += " --max_completion_length 12 --max_prompt_length 256 --model_name_or_path"
    # On a CPU the share must cover all that this process holds, which includes the trainer.
    vllm = "--use_vllm --vllm_gpu_memory_utilization 0.3"
    for name, who in {"base": MODEL, "own": config.output_dir, "vllm": f"{config.output_dir} {vllm}"}.items():
        command(f"{flags} {who} --output_dir {folder}/{name}".split())


if __name__ == "__main__":
    with ExitStack() as stack:
        if not ON_GPU:
            target = "vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm"
            stack.enter_context(patch(target, keep_weights_as_they_are))
        if "unsynced" in sys.argv[2] or (len(sys.argv) > 3 and not ON_GPU):
            generation = "trl.generation.vllm_generation"
            stack.enter_context(patch(f"{generation}.VLLMGeneration.sync_weights", lambda self: None))
            stack.enter_context(patch(f"{generation}.VLLMClient.init_communicator", lambda self, device: None))
        runs = {"evaluation": evaluate_saved_agent, "small": send_small_updates}
        runs.get(sys.argv[2].partition("-")[2], main)(*sys.argv[1:])
