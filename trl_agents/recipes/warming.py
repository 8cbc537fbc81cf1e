"""A recipe's warm start."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from datasets import Dataset

from trl_agents._utils.files import local_path
from trl_agents._utils.ranks import on_first_rank, rank_and_count
from trl_agents.policy.settings import AGENT_FILE, CONFIG_NAMES, INCOMPLETE, ActingSettings
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.imitation_config import ImitationConfig
from trl_agents.trainers.imitation_trainer import ImitationTrainer
from trl_agents.trainers.run.files import holds_a_run, starting_checkpoint, unused_folder

_FOLDER = "warm_start"
_SHARED = (
    *(CONFIG_NAMES.get(setting.name, setting.name) for setting in fields(ActingSettings)),
    *("seed", "use_cpu", "bf16", "fp16", "deepspeed", "model_init_kwargs", "trust_remote_code", "disable_tqdm"),
    *("trainable_layers", "share_prefixes", "max_packed_tokens", "per_device_train_batch_size"),
)


def warm_start(
    model: str, config: AgentConfig, demonstrate: Callable[[], Dataset], peft_config: Any = None, **settings: Any
) -> str:
    """Train on demonstrations before a run, with that run's prompt and hardware settings.

    Args:
        model: The name or path of the model to start from.
        config: The config of the run that follows. The result is saved in `warm_start/` in its output folder.
        demonstrate: Returns the demonstrations. It is not called for a resumed run.
        peft_config: If given, an adapter is trained, which the run then trains further.
        settings: Further fields of the `ImitationConfig`.

    Returns:
        The name or path to pass as the next trainer's `model`.
    """
    output_dir = local_path(config.output_dir)
    folder = output_dir / _FOLDER
    checkpoint = starting_checkpoint(output_dir, config.resume_from_checkpoint)
    if checkpoint:
        # The checkpoint has the weights. The returned model serves only as the reference model, if there is one.
        folder = folder if folder.exists() else checkpoint.parent / _FOLDER
        return str(folder) if (folder / AGENT_FILE).exists() and not (folder / INCOMPLETE).exists() else model

    def move_stale_folder() -> None:
        # A warm start left by a run that stopped before its first rollout may have had other settings.
        if holds_a_run(folder):
            folder.rename(unused_folder(str(folder)))

    on_first_rank(move_stale_folder)
    shared = {name: getattr(config, name) for name in _SHARED}
    args = ImitationConfig(str(folder), save_strategy="no", logging_strategy="no", **shared | settings)
    trainer = ImitationTrainer(model, args, demonstrations=demonstrate(), peft_config=peft_config)
    if rank_and_count()[0] == 0:
        print(f"A warm start comes first: {trainer.warm_start}.", flush=True)
    trainer.train()
    trainer.save_locally()
    trainer.accelerator.wait_for_everyone()
    return str(folder)
