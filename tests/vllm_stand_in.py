"""A stand-in for the client of a vLLM server, so that TRL's real `VLLMGeneration` runs where vLLM is not installed."""

import copy
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from peft import LoraConfig

from tests.tiny import PLAIN_SGD, make_trainer, tiny_model, tiny_tokenizer
from tests.vllm_engine_stand_in import LLM
from trl_agents._utils.hashing import derive_seed
from trl_agents.models.sampling import sample_replies

SETTINGS = PLAIN_SGD | dict(action_mode="generate", use_vllm=True, vllm_mode="server", updates_per_rollout=2)
# Made before any config turns ZeRO-3 on, which would shard it.
SERVED = tiny_model()
TOKENIZER = tiny_tokenizer()


class Client:
    """It serves its own copy of the tiny model. A reply depends on the prompt and the weights alone."""

    def __init__(self, **_):
        self.model, self.syncs, self.requests = copy.deepcopy(SERVED), 0, []
        self.log_shift, self.caching = 0.0, True

    def init_communicator(self, device):
        pass

    def reset_prefix_cache(self):
        pass

    def get_server_info(self):
        return {
            "model_config": {
                "logprobs_mode": "processed_logprobs",
                "return_sampling_mask": False,
                "dtype": str(self.model.dtype),
            },
            "cache_config": {"enable_prefix_caching": self.caching},
        }

    def update_named_params(self, metadata, weights):
        self.model.load_state_dict({name: weight.clone() for name, weight in weights})
        self.syncs += 1

    def generate(self, prompts, n, temperature, max_tokens, generation_kwargs, **_):
        self.requests.append(dict(generation_kwargs, temperature=temperature, n=n))
        seeds = [derive_seed(*prompt) for prompt in prompts]

        def stops(tokens):
            text = TOKENIZER.decode(tokens)
            return tokens[-1] in generation_kwargs["stop_token_ids"] or any(
                s in text for s in generation_kwargs["stop"]
            )

        draws = sample_replies(self.model, list(map(tuple, prompts)), seeds, temperature, max_tokens, stops)
        return {
            "prompt_ids": prompts,
            "completion_ids": [list(draw.query.replies[0]) for draw in draws],
            "logprobs": [[[logp - self.log_shift] for logp in draw.logps] for draw in draws],
        }


def served_trainer(folder, options=None, **settings):
    module = "trl.generation.vllm_generation"
    with (
        patch(f"{module}.VLLMClient", Client),
        patch(f"{module}.is_vllm_available", lambda **_: True),
        patch("trl_agents.trainers.preflight.require"),
    ):
        return make_trainer(folder, options, vllm_server_base_url="http://127.0.0.1:9", **SETTINGS | settings)


def tiny_llm(dtype=torch.float32):
    """A colocated engine on its own copy of the tiny model, with the draws of the trainer's own sampler."""
    model = copy.deepcopy(SERVED).to(dtype)

    def write(prompt, settings):
        (draw,) = sample_replies(
            model, [prompt], [settings.seed], settings.temperature, settings.max_tokens, lambda _: False
        )
        return draw.query.replies[0], draw.logps

    return LLM(write, dict(model.named_parameters()), TOKENIZER, dtype)


def uneven_run(folder, model, kind):
    """Three episodes of different lengths, and an evaluation that leaves one of two ranks with none."""
    from tests.ranks.cases import whole_weights
    from tests.worlds import corridor_tasks

    options = {"model": model, "eval_dataset": corridor_tasks([3])}
    if kind == "lora":
        options["peft_config"] = LoraConfig(lora_alpha=256, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = served_trainer(folder, options, tasks_per_rollout=3, num_generations=3, max_rollouts=2, entropy_coef=0.1)
    before = whole_weights(trainer)
    trainer.train()
    assert max(line.get("sampling/logp_gap/max", 0) for line in trainer.state.log_history) < 1e-3
    return whole_weights(trainer) - before, trainer.evaluate()["eval_episode_length"]


if __name__ == "__main__":
    if "failing" in sys.argv:
        Client.generate = Mock(side_effect=ConnectionError("the server is gone"))
    for kind in ("full", "lora"):
        result = uneven_run(Path(sys.argv[1], kind), sys.argv[2], kind)
        if torch.distributed.get_rank() == 0:
            torch.save(result, Path(sys.argv[1], kind, "result.pt"))
    torch.distributed.destroy_process_group()
