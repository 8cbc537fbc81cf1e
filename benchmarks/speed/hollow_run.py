"""One rank of the paper's ALFWorld run, with all that the host does and next to none of the GPU's arithmetic.

python -m benchmarks.speed.hollow_run FOLDER GAMES [FLAG ...], under a launcher. `benchmarks.speed.host` starts it.

The model has the modules of Qwen2.5-1.5B at 1/64 of their width, and computes a few positions of each pass. A stand-in
for vLLM's engine gives out replies of 10 to 200 tokens of thought. The games, prompts, tokenizer, credit, packing,
losses, DeepSpeed and optimizer are real, and the passes are those that the recipe plans for two cards of 80 GB.
"""

import json
import random
import runpy
import sys
import time
import zlib
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen2Model, Trainer, TrainerCallback
from trl import ModelConfig, get_peft_config
from trl.generation.vllm_generation import VLLMGeneration

from tests.ranks.zero_defaults import change_zero_defaults
from tests.vllm_engine_stand_in import LLM, colocated
from trl_agents import ParsedAction, ShadowConfig, ShadowTrainer
from trl_agents.envs import ALFWorld
from trl_agents.models.probe import Shortcuts
from trl_agents.models.runner import ModelRunner
from trl_agents.recipes import parse_recipe
from trl_agents.recipes.planning import GB, Cards

NARROWING = 64
VOCABULARY = 151_936 // NARROWING
POSITIONS = 4
# Of every token, to the trainer. vLLM's differs by this much on average, as rounding in bf16 makes it.
LOG_PROBABILITY = -1.0
DRIFT = 0.01
# DeepSpeed's defaults, in numbers of weights. They shrink with the matrices, so that it fetches as often as it would.
ZERO_SIZES = {
    "param_persistence_threshold": 10**5,
    "prefetch_bucket_size": 5 * 10**7,
    "max_reuse_distance": 10**9,
    "max_live_parameters": 10**9,
    "reduce_bucket_size": 5 * 10**8,
}
FLAGS = """
    --use_vllm true --vllm_enable_sleep_mode true --ddp_backend gloo
    --logging_steps 1 --save_strategy no --eval_strategy no --disable_tqdm true
"""


def save_model(folder, tokenizer_name):
    """Write the model, its tokenizer and the config of ZeRO-3."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = AutoConfig.for_model(
        "qwen2",
        num_hidden_layers=28,
        hidden_size=1536 // NARROWING,
        intermediate_size=8960 // NARROWING,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    zero3 = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    Path(folder, "zero3.json").write_text(json.dumps(zero3))


def hollow_out(stack):
    """Every module is still called, and every weight gets a gradient."""
    whole_forward = Qwen2Model.forward

    def forward(self, input_ids, **_):
        output = whole_forward(self, input_ids[:1, :POSITIONS] % VOCABULARY, use_cache=False)
        output.last_hidden_state = output.last_hidden_state.mean(1, keepdim=True).expand(*input_ids.shape, -1)
        return output

    def read_out(logits_of, states, targets, **_):
        level = logits_of(states[:1]).mean()
        return (level - level.detach() + LOG_PROBABILITY).expand(len(targets), 2)

    def new_cache(self, model):
        self.examine(model)

    stack.enter_context(patch.object(Qwen2Model, "forward", forward))
    stack.enter_context(patch("trl_agents.models.head.read_out", read_out))
    stack.enter_context(patch("trl_agents.models.runner.probe", lambda model: Shortcuts(True, True)))
    stack.enter_context(patch.object(ModelRunner, "new_cache", new_cache))


def scripted_engine(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    words = tokenizer.encode(" I need to find the mug and take it to the sink, so I should open a drawer first.")
    draws = random.Random(0)
    replies = []
    for _ in range(1009):
        thought = draws.choices(words, k=draws.randint(10, 200))
        tokens = tokenizer.encode("<think>") + thought + tokenizer.encode("</think><action>go to desk 1</action>")
        replies.append((tokens, [LOG_PROBABILITY + draws.uniform(-2 * DRIFT, 2 * DRIFT) for _ in tokens]))
    weights = defaultdict(lambda: torch.empty(0))
    llm = LLM(lambda prompt, settings: replies[settings.seed % len(replies)], weights, tokenizer, torch.bfloat16)
    llm.load_weights = weights.update
    llm.sleep = lambda level: None
    return llm


def any_action(reply, actions):
    """A policy that acts at random, so that nearly all episodes run to the step limit."""
    return ParsedAction(actions[zlib.crc32(reply.encode()) % len(actions)], True)


def planned(flags):
    """Return the configs that the recipe makes for the cards."""
    paper = runpy.run_path("recipes/shadow_alfworld.py")["PAPER"]
    # The default on a GPU, which the plan may change.
    paper |= {"activation_checkpointing": True}
    cards = Cards(80 * GB, count=2, zero_stage=3 if "--deepspeed" in flags else 0)
    with patch.object(Cards, "find", lambda **_: cards):
        config, model = parse_recipe((ShadowConfig, ModelConfig), paper, paper, flags)
    model.lora_r //= NARROWING
    return config, get_peft_config(model)


class Clock(TrainerCallback):
    """Times the training loop, and each call of some methods."""

    def __init__(self):
        self.seen = defaultdict(list)

    def on_train_begin(self, *_, **__):
        self.seen["wall"].append(time.perf_counter())
        self.seen["cpu"].append(time.process_time())

    on_train_end = on_train_begin

    def timing(self, owner, name):
        method = getattr(owner, name)

        def timed(*args, **kwargs):
            began = time.perf_counter()
            used = time.process_time()
            result = method(*args, **kwargs)
            self.seen[name].append(
                {"began": began, "wall": time.perf_counter() - began, "cpu": time.process_time() - used}
            )
            return result

        return patch.object(owner, name, timed)


def main(folder, games, flags):
    change_zero_defaults(**{name: size // NARROWING**2 for name, size in ZERO_SIZES.items()})
    config, lora = planned([*flags, *FLAGS.split()])
    suite = ALFWorld.demo() if games == "demo" else ALFWorld(games)
    tasks = suite.tasks("train").select(range(config.tasks_per_rollout))
    # A game is compiled once, and then comes from the cache.
    for task in tasks:
        suite().reset(**task)
    clock = Clock()
    with ExitStack() as stack:
        hollow_out(stack)
        stack.enter_context(colocated(scripted_engine(folder)))
        stack.enter_context(clock.timing(VLLMGeneration, "sync_weights"))
        stack.enter_context(clock.timing(Trainer, "training_step"))
        trainer = ShadowTrainer(
            folder,
            config,
            tasks,
            environment_factory=suite,
            action_parser=any_action,
            peft_config=lora,
            callbacks=[clock],
        )
        trainer.train()
    if trainer.is_world_process_zero():
        names = ("per_device_train_batch_size", "max_packed_tokens", "activation_checkpointing")
        seen = clock.seen | {"log": trainer.state.log_history, "engine": type(trainer.model_wrapped).__name__}
        seen["plan"] = {name: getattr(trainer.args, name) for name in names}
        Path(trainer.args.output_dir, "seen.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
