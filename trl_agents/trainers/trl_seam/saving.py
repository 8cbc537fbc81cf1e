"""Checkpoints that are whole or marked, and uploads that hold only the model and never end a run."""

import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer
from transformers.trainer_utils import rotate_checkpoints

from trl_agents._utils.files import write_json
from trl_agents._utils.ranks import on_every_rank
from trl_agents.policy.settings import AGENT_FILE
from trl_agents.storage.progress import ProgressLog
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run import files as run_files
from trl_agents.trainers.trl_seam.loop import LoopSeam, changed

logger = logging.getLogger(__name__)


class SavingSeam(LoopSeam):
    # How long the log was when the best checkpoint took the place of the last weights, if it has.
    best_loaded_at: int | None = None
    progress_log: ProgressLog

    def __init__(self, model: Any, args: AgentConfig, *others: Any, **kwargs: Any) -> None:
        if args.hub_token:
            args.hub_token = _Secret(args.hub_token)
        super().__init__(model, args, *others, **kwargs)

    def on_saving_ranks(self, write: Callable[..., None], *args: Any) -> None:
        """Write files on the rank that saves, or on each node's. The others wait, and share any error."""
        on_every_rank(lambda: write(*args) if self.args.should_save else None)

    def save_locally(self, output_dir: str | None = None) -> None:
        """`save_model` without the upload."""
        self.save_model(output_dir, _internal_call=True)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """It is marked incomplete until every rank is done. Only then is it uploaded, or an older one deleted."""
        args, run_dir = self.args, self._get_output_dir(trial)
        folder = Path(run_dir, f"checkpoint-{self.state.global_step}")
        self.on_saving_ranks(run_files.mark_incomplete, folder)
        with changed(args, save_total_limit=None, push_to_hub=False), run_files.naming_write_errors(folder):
            Trainer._save_checkpoint(self, model, trial)
        self.accelerator.wait_for_everyone()
        position = self.progress.position(self.state.global_step)
        self.on_saving_ranks(self._save_run_state, folder)
        self.on_saving_ranks(run_files.finish_checkpoint, folder, position)
        if args.push_to_hub and self.is_world_process_zero():
            # Remaining updates hold prompts and replies, so of such a checkpoint only the model is uploaded.
            strategy = "every_save" if position.pending and args.hub_strategy != "end" else args.hub_strategy
            with surviving_upload_errors(), changed(args, hub_strategy=strategy):
                self._push_from_checkpoint(str(folder))
        if args.should_save:
            rotate_checkpoints(run_dir, args.save_total_limit, self.state.best_model_checkpoint)

    def _save_run_state(self, folder: Path) -> None:
        self.progress_log.save(folder)
        if self.use_adaptive_entropy:
            # TRL's own file, which it reads on resuming.
            state = {"entropy_coef": self.entropy_coef, "last_world_entropy": self._last_world_entropy}
            write_json(folder / "entropy_ctrl_state.json", state)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.best_loaded_at = len(self.state.log_history)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Before training, a refusal is worth stopping for. An outage is not: the first upload tries again."""
        self.push_in_progress = None
        try:
            super().init_hf_repo(*args, **kwargs)
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            refused = isinstance(error, ValueError) or (status < 500 and status != 429)
            if refused or hasattr(self, "progress"):
                raise
            warn_of_failed_upload(error)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload the model, its tokenizer and its card. Rollouts stay on this machine."""
        # Saving can take all ranks, so none may leave before it for lack of a repository.
        on_every_rank(lambda: self._make_repository(kwargs.get("token"), kwargs.get("private")))
        with self._uploading_only_the_model():
            self._finish_current_push()
            return super().push_to_hub(*args, **kwargs)

    def _make_repository(self, token: str | None = None, private: bool | None = None) -> None:
        if self.hub_model_id is None:
            with changed(self.args, hub_private_repo=self.args.hub_private_repo if private is None else private):
                self.init_hf_repo(token=token)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if self.args.hub_strategy == "end" or (busy and not self.args.hub_always_push):
            return
        # An upload reads its files as it goes, so they must not change under it.
        self._finish_current_push()
        self._make_repository()
        with self._uploading_only_the_model():
            self.create_model_card()
            shutil.copy(Path(checkpoint_folder, AGENT_FILE), self.args.output_dir)
            super()._push_from_checkpoint(checkpoint_folder)
        for job in getattr(self.push_in_progress, "jobs", ()):
            job.add_done_callback(_report_upload)

    @contextmanager
    def _uploading_only_the_model(self) -> Iterator[None]:
        """`Trainer` saves to its output folder and uploads all of it. Lend it one with nothing else in it."""
        output_dir = self.args.output_dir
        # The folder's name is the repository's default name.
        staging = Path(output_dir, "_hub", Path(output_dir).absolute().name)
        staging.mkdir(parents=True, exist_ok=True)
        with changed(self.args, output_dir=str(staging)):
            yield


class _Secret(str):
    """`Trainer` pickles its arguments into every checkpoint, and uploads them. This is pickled as None."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "_Secret":
        return self


def _report_upload(job: Future) -> None:
    with surviving_upload_errors():
        job.result()


def warn_of_failed_upload(error: BaseException) -> None:
    logger.warning(f"An upload to the Hub failed, and the model is saved only here. {type(error).__name__}: {error}")


@contextmanager
def surviving_upload_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors and its HTTP library's have no common base.
        warn_of_failed_upload(error)
