"""Saves a model's folder: the weights, the acting settings, the card and, for some adapters, the base model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel
from typing_extensions import override

from trl_agents._utils.files import local_path
from trl_agents.models.adapters import BASE_FOLDER, copy_named_adapter, name_the_base, save_base, skip_peft_model_card
from trl_agents.models.loading import tokenizer_in
from trl_agents.policy.serving import served_generation_config, served_tokenizer
from trl_agents.policy.settings import INCOMPLETE
from trl_agents.trainers.player import Player
from trl_agents.trainers.run import files
from trl_agents.trainers.run.record import History
from trl_agents.trainers.trl_seam.checkpoints import CheckpointSeam


class SavingSeam(CheckpointSeam):
    player: Player
    processing_class: Any
    uses_expert: bool
    _shared_base: Path | None = None

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or adapter, its tokenizer, card and acting settings to `output_dir` or the run's folder."""
        args = self.args
        folder = local_path(output_dir or args.output_dir)
        if self.is_deepspeed_enabled and self.model_wrapped is self.model:
            raise ValueError("Under DeepSpeed, a model can be saved only once `train` has begun.")
        if self.has_lost_the_model():
            raise ValueError(
                "Another trainer has trained this one's model or added an adapter to it, so these are no longer this "
                "run's weights. Save a model before passing it on. The other trainer can save it as it is now."
            )
        # `_save_checkpoint` manages a checkpoint's INCOMPLETE marker.
        is_checkpoint = _internal_call and folder.name == f"checkpoint-{self.state.global_step}"
        is_adapter = isinstance(self.model, PeftModel)
        if not is_checkpoint:
            files.on_saving_ranks(args, files.begin_saving, folder, bool(self.state.global_step), is_adapter)
        with nullcontext() if is_checkpoint else files.naming_write_errors(folder):
            if self.run.record.has_own_base:
                self._save_base(folder, is_checkpoint)
            elif is_adapter:
                name_the_base(self.model, revision=args.loading_options.get("revision"))
            with skip_peft_model_card(self.model), self.saving_for_servers():
                super().save_model(str(folder), _internal_call=True)
        if args.should_save:
            copy_named_adapter(self.model, folder)
            mode = self.player.mode
            if mode.by_token:
                config = served_generation_config(self.model.generation_config, mode.chat, mode.settings)
                config.save_pretrained(folder)
            self.run.save_with_model(folder, self.agent_file())
            self.create_model_card(folder=folder)
            if not is_checkpoint:
                (folder / INCOMPLETE).unlink()

    @contextmanager
    def saving_for_servers(self) -> Iterator[None]:
        """Temporarily give `processing_class`, which `Trainer` saves, the template and parser for servers."""
        own = self.processing_class
        served = served_tokenizer(self.player.mode.chat, self.player.calls_tools)
        if tokenizer_in(own) is own:
            self.processing_class = served
        else:
            self.processing_class = copy.copy(own)
            self.processing_class.tokenizer = served
            self.processing_class.chat_template = served.chat_template
        try:
            yield
        finally:
            self.processing_class = own

    def save_locally(self, output_dir: str | None = None) -> None:
        """Save the model as `save_model` does, without uploading it."""
        self.save_model(output_dir, _internal_call=True)

    @override
    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        *,
        folder: Path | None = None,
    ) -> None:
        """Write the model card, with the latest metrics, to `folder` or else the run's folder.

        The file is README.md, or MODEL_CARD.md if someone else wrote or edited the folder's README.md.
        `model_name`, `dataset_name` and `tags` are as in TRL.
        """
        if not self.is_world_process_zero():
            return
        repository = self.hub_model_id or self.args.hub_model_id or self.run.folder.name
        tags = [tags] if isinstance(tags, str) else list(tags or ())
        if self.uses_expert:
            tags.insert(0, "trained-with-expert-feedback")
        card = self.run.record.card(self._history(), repository, model_name, dataset_name, tags)
        card.write(folder or self.run.folder)

    def agent_file(self) -> dict[str, Any]:
        """Return the content of `agent_config.json` for the current weights."""
        return self.run.record.agent_file(self.player.mode, self._history(), self.accelerator.native_amp)

    def _history(self) -> History:
        return History.of(self.state, self.progress.rollouts, self.best_loaded_at)

    def _save_base(self, folder: Path, is_checkpoint: bool) -> None:
        """Save an adapter's base model. Checkpoints share one copy in the run's folder. All ranks must call this."""
        base = (folder.parent if is_checkpoint else folder) / BASE_FOLDER
        is_its_source = base.resolve() == Path(self.model.config.name_or_path).resolve()
        if base != self._shared_base and not is_its_source:
            with self.gathered_model() as model:
                files.on_saving_ranks(self.args, save_base, model, self.processing_class, base)
        if is_checkpoint:
            self._shared_base = base
        name_the_base(self.model, own_base=base)
