"""What a trainer leaves for others: the saved agent, its card, and its rollouts on the Hub."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel

from trl_agents._utils.files import write_text
from trl_agents._utils.ranks import on_first_rank
from trl_agents.envs.mix import Source
from trl_agents.policy.actor import Actor
from trl_agents.policy.settings import AGENT_FILE, INCOMPLETE, read_agent_file, write_agent_file
from trl_agents.storage.hub import push_rollouts
from trl_agents.trainers.run import files as run_files
from trl_agents.trainers.run.identity import Identity
from trl_agents.trainers.run.model_card import ModelCard
from trl_agents.trainers.trl_seam import GRPOSeam, surviving_upload_errors

# Inherited settings that change what is learnt, beside those in a run's identity.
_ALSO_COMPARED = (
    *("epsilon", "epsilon_high", "delta", "use_bias_correction_kl", "max_grad_norm", "max_completion_length"),
    *("entropy_coef_delta", "entropy_coef_min", "entropy_coef_max", "max_steps", "num_train_epochs"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "chat_template_kwargs", "use_vllm", "bf16", "fp16"),
)


class Publishing(GRPOSeam):
    actor: Actor
    _source: Source
    _origin: Mapping[str, Any]
    # The run was begun by release 792a64c, which chose no defaults.
    _keeps_plain_defaults = False
    # The names of the trainer's arguments that are code.
    _custom_parts: dict[str, str]

    @property
    def warm_start(self) -> str | None:
        """What the model was taught before reinforcement learning, in words, if it was."""
        return self._origin.get("warm_start")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or adapter, its tokenizer, its card, and the settings under which it acts."""
        args, folder = self.args, Path(output_dir or self.args.output_dir)
        if self.is_deepspeed_enabled and self.model_wrapped is self.model:
            raise ValueError("Under DeepSpeed, a model can be saved only once `train` has begun.")
        # A checkpoint has more to come, and sees to its own mark.
        marks = not (_internal_call and folder.name == f"checkpoint-{self.state.global_step}")
        if marks and args.should_save:
            self._begin_saving(folder)
        with run_files.naming_write_errors(folder) if marks else nullcontext():
            super().save_model(str(folder), _internal_call=True)
        if args.should_save:
            write_agent_file(folder, self._agent_file_content())
            self.create_model_card(folder=folder)
            if marks:
                (folder / INCOMPLETE).unlink()
        if args.push_to_hub and not _internal_call:
            with surviving_upload_errors():
                self.push_to_hub("Model save")

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        *,
        folder: Path | None = None,
    ) -> None:
        """Write README.md, with the latest success that was measured."""
        if not self.is_world_process_zero():
            return
        repository = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        rollouts, steps, log_history = self._behind_the_weights()
        base = self.model.config.name_or_path
        card = ModelCard(
            name=model_name or repository.rpartition("/")[2],
            repository=repository,
            method=self.method_name,
            paper=self.paper,
            base_model=base if base and not Path(base).exists() else None,
            dataset=dataset_name,
            is_adapter=isinstance(self.model, PeftModel),
            source=self._source,
            args=self.args,
            steps=steps,
            rollouts=rollouts,
            log_history=log_history,
            tags=list(dict.fromkeys([*self.model_tags, *([tags] if isinstance(tags, str) else tags or ())])),
            custom_parts=self._custom_parts,
            warm_start=self.warm_start,
        )
        write_text(Path(folder or self.args.output_dir, "README.md"), str(card))

    def push_rollouts_to_hub(self, repo_id: str, *, private: bool = True) -> str:
        """Upload the saved rollouts as a dataset of their own, and return its address."""
        args = self.args
        return on_first_rank(lambda: push_rollouts(args.output_dir, repo_id, private=private, token=args.hub_token))

    def _agent_file_content(self) -> dict[str, Any]:
        args, (rollouts, steps, _) = self.args, self._behind_the_weights()
        precision = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
        return {
            "rollouts": rollouts,
            "steps": steps,
            "seed": args.seed,
            **vars(self.actor.settings),
            **self._custom_parts,
            "eos_token_ids": sorted(self.actor.chat.stop_ids),
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "autocast": precision if self.accelerator.native_amp else None,
            "warm_start": self.warm_start,
            "base_model": self._base_model(),
            **({} if self._keeps_plain_defaults else {"chosen": self._chosen()}),
            **vars(self._identity()),
        }

    def _describe_run(self) -> dict[str, Any]:
        """What `trl-agents report` tells runs apart by."""
        args, identity = self.args, self._identity()
        settings = {"model": self._base_model(), **identity.run, **identity.settings}
        settings |= {name: getattr(args, name) for name in _ALSO_COMPARED}
        return {
            "run_name": args.run_name if args.run_name != args.output_dir else None,
            "warm_start": self.warm_start,
            "settings": settings | self._custom_parts | dict.fromkeys(self._chosen(), "auto"),
        }

    def _base_model(self) -> str:
        return self._origin.get("base_model") or Path(self.model.config.name_or_path).name

    def _chosen(self) -> dict[str, Any]:
        return {name: value for name, value in self.args.chosen.items() if self.args.left_unset(name)}

    def _behind_the_weights(self) -> tuple[int, int, list[dict[str, Any]]]:
        """The rollouts, the updates and the log lines that belong to the model as it is now."""
        state, loaded_at = self.state, self.best_loaded_at
        if loaded_at is None:
            return self.progress.rollouts, state.global_step, state.log_history
        best = read_agent_file(Path(state.best_model_checkpoint, AGENT_FILE))
        earlier = [line for line in state.log_history[:loaded_at] if line["step"] <= best["steps"]]
        later = [line | {"step": best["steps"]} for line in state.log_history[loaded_at:]]
        return best["rollouts"], best["steps"], earlier + later

    def _identity(self) -> Identity:
        return Identity.of(self.method_name, self.model, self.args, self._source, self.train_dataset)

    def _begin_saving(self, folder: Path) -> None:
        # As when a notebook is run again, `train` refuses the folder, and the next cell saves.
        if (
            not self.state.global_step
            and (folder / AGENT_FILE).exists()
            and read_agent_file(folder / AGENT_FILE)["steps"]
        ):
            raise FileExistsError(f"{folder} holds a trained model, and this one is untrained. Choose another folder.")
        run_files.mark_incomplete(folder)
