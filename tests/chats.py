"""Real models' chat templates on a tokenizer of bytes, and a model that writes what it is told to."""

import re
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import Mock, patch

import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trl_agents.episodes import Query, Response, plain_ids
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import BatchSampler

_FOLDER = Path(trl.__file__).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_CONTROLS = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?s>")  # noqa: RUF001
# What ends a turn, for the templates that write `eos_token` or leave it to the model.
_ENDS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<turn|>", "<end_of_turn>", "<end_of_utterance>"]
_ENDS += ["<|END_OF_TURN_TOKEN|>", "</assistant>"]


def shipped_tokenizer(name, extra=()):
    """The template of that name in TRL, with a token for each of its control tokens."""
    template = (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    eos = next((end for end in _ENDS if end in template), "</s>")
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", eos, *extra, *_CONTROLS.findall(template)}))
    backend.add_tokens(["<think>", "</think>"] * ("</think>" in template))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template)


def _sampler(limits, write):
    def reply(prompt, seed):
        ids = tuple(write(prompt, seed))[: limits.max_tokens]
        ids = next((ids[:n] for n in range(1, len(ids)) if limits.is_complete(ids[:n])), ids)
        return Response(Query(prompt, (ids,)), 0, (-1.0,) * len(ids))

    return BatchSampler(lambda prompts, seeds: list(map(reply, prompts, seeds)))


def dictated_backend(ids):
    """Of a model that writes these tokens, whatever it is asked."""
    return Mock(sampler=lambda limits: nullcontext(_sampler(limits, lambda *_: ids)))


def decide(mode, situation, ids):
    """The decision of a model that writes these tokens, for as long as it is let."""
    with mode.policy(dictated_backend(ids), 1.0) as policy:
        return policy([situation], [0])[0]


@contextmanager
def dictating(tokenizer, write):
    """Within this, every model's reply is the text `write(prompt, seed)`, and the end of its turn."""

    def ids(prompt, seed):
        text = write(tokenizer.decode(plain_ids(prompt)), seed)
        return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    with patch.object(ModelRunner, "sampler", lambda _, __, limits, *___: _sampler(limits, ids)):
        yield
