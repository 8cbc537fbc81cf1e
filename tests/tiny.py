"""A tiny random model, and a trainer around it, for tests that need no download."""

import zlib
from itertools import chain

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.worlds import Corridor, GuidedCorridor, corridor_tasks
from trl_agents import ImitationTrainer, ParsedAction, PPOTrainer, RICOLTrainer, ShadowTrainer

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Adam and gradient clipping would hide a wrongly scaled loss.
PLAIN_SGD = dict(optim="sgd", learning_rate=0.05, max_grad_norm=0.0, lr_scheduler_type="constant")


def tiny_tokenizer(template=CHAT_TEMPLATE):
    """One token for each byte."""
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)


def tiny_model(kind="llama", attention="sdpa", **overrides):
    sizes = dict(vocab_size=258, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    settings = dict(num_key_value_heads=2, initializer_range=0.1, bos_token_id=256, eos_token_id=257)
    torch.default_generator.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | settings | overrides)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def scrambling_parser(reply, actions):
    """A random model writes no tags. This makes an action of whatever it does write."""
    code = zlib.crc32(reply.encode())
    return ParsedAction(actions[code % len(actions)], well_formed=code % 5 > 0)


def short_prompt(situation):
    """The goal, the history and the observation, without the words around them."""
    return " ".join([situation.goal, *chain(*situation.history), situation.observation])


SHORT = {"prompt_builder": short_prompt}


def patchy_critic(requests):
    """Has no feedback on some steps, and different feedback on steps that share a prompt."""
    return [None if r.seed % 4 == 0 else f"HINT {len(r.steps)} {r.success}" for r in requests]


def make_trainer(output_dir, trainer_options=None, trainer_class=ShadowTrainer, *, layers=2, **settings):
    defaults = dict(
        action_mode="choose",
        tasks_per_rollout=2,
        num_generations=4,
        max_episode_steps=4,
        history_length=1,
        # Sums over a random model's tokens are far apart, and would leave nothing to chance.
        temperature=30.0 if settings.get("action_mode", "choose") == "choose" else 0.8,
        max_rollouts=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    if settings.get("action_mode") == "generate":
        defaults["max_completion_length"] = 6
    config = trainer_class.config_class(str(output_dir), **defaults | settings)
    options = dict(
        model=tiny_model(num_hidden_layers=layers),
        processing_class=tiny_tokenizer(),
        environment_factory=Corridor,
        train_dataset=corridor_tasks(),
        eval_dataset=corridor_tasks((2, 1)),
        action_parser=scrambling_parser if config.action_mode == "generate" else None,
    )
    return trainer_class(args=config, **options | (trainer_options or {}))


def make_quick_trainer(output_dir, trainer_options=None, **settings):
    """For tests of a run's course. With one layer, a wrong mask or position within a prompt might not show."""
    return make_trainer(output_dir, SHORT | (trainer_options or {}), layers=1, **settings)


def make_ricol_trainer(output_dir, critic, trainer_options=None, **settings):
    return make_trainer(output_dir, {"critic": critic, **(trainer_options or {})}, RICOLTrainer, **settings)


def make_ppo_trainer(output_dir, trainer_options=None, **settings):
    defaults = dict(tasks_per_rollout=8, num_generations=1, value_warmup_rollouts=0)
    return make_trainer(output_dir, trainer_options, PPOTrainer, **defaults | settings)


def make_imitation_trainer(output_dir, demonstrations, trainer_options=None, **settings):
    """Without demonstrations, the corridor's expert labels the policy's states."""
    options = {"environment_factory": GuidedCorridor, "action_parser": None}
    if demonstrations is not None:
        options |= {"demonstrations": demonstrations, "train_dataset": None}
    options |= trainer_options or {}
    return make_trainer(output_dir, options, ImitationTrainer, **{"num_generations": 1} | settings)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def weight_change(trainer, **options):
    before = weights(trainer.model)
    trainer.train(**options)
    return weights(trainer.model) - before


def assert_same_change(change, expected):
    assert expected.norm() > 1e-3
    error = float((change - expected).norm() / expected.norm())
    assert error <= 1e-4, error


def saved_rows(output_dir):
    return Dataset.from_parquet(sorted(map(str, output_dir.glob("rollouts/*"))), cache_dir=str(output_dir / "_cache"))
