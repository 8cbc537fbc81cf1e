"""Hub uploads that contain only the model, respect the requested privacy, and never end a run by failing."""

import logging
import shutil
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import model_info
from typing_extensions import override

from trl_agents._utils.ranks import on_every_rank, on_first_rank
from trl_agents.models.adapters import BASE_FOLDER
from trl_agents.storage.hub import push_rollouts
from trl_agents.trainers.run.files import Position
from trl_agents.trainers.trl_seam.loading import overriding
from trl_agents.trainers.trl_seam.saving import SavingSeam

logger = logging.getLogger(__name__)


class HubSeam(SavingSeam):
    hub_model_id: str | None

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or adapter, its tokenizer, card and acting settings to `output_dir` or the run's folder.

        With `push_to_hub=True`, upload them too.
        """
        super().save_model(output_dir, _internal_call)
        if self.args.push_to_hub and not _internal_call:
            with surviving_upload_errors():
                self.push_to_hub("Model save")

    @override
    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload the model, its tokenizer and its card, with `Trainer`'s arguments. Rollouts stay on this machine."""
        # Saving can be collective, so if the repository cannot be created, all ranks must raise together.
        on_every_rank(lambda: self._make_repository(kwargs.get("token"), kwargs.get("private")))
        with overriding(self.args, output_dir=str(self._staging_folder())):
            self._finish_current_push()
            return super().push_to_hub(*args, **kwargs)

    def push_rollouts_to_hub(self, repo_id: str, *, private: bool = True) -> str:
        """Upload the saved rollouts as the dataset `repo_id`, private by default, and return its URL."""
        args = self.args
        return on_first_rank(lambda: push_rollouts(args.output_dir, repo_id, private=private, token=args.hub_token))

    @override
    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository. A rejection raises, but an outage only warns, since the first upload retries."""
        self.push_in_progress = None
        try:
            self._make_repository(token, private)
        except Exception as error:
            if _is_refusal(error):
                raise
            _warn_of_failed_upload(error)

    def after_checkpoint(self, checkpoint: Path, position: Position) -> None:
        args = self.args
        is_busy = getattr(self, "push_in_progress", None) and not self.push_in_progress.is_done()  # type: ignore[attr-defined]
        if not (args.push_to_hub and self.is_world_process_zero()) or args.hub_strategy == "end":
            return
        if is_busy and not args.hub_always_push:
            return
        # Pending updates contain prompts and replies, so only the model of such a checkpoint is uploaded.
        strategy = "every_save" if position.pending else args.hub_strategy
        with surviving_upload_errors():
            # An upload reads its files as it goes, so they must not change under it.
            self._finish_current_push()
            self._make_repository()
            staging = self._staging_folder()
            self.create_model_card(folder=staging)
            self.run.save_with_model(staging, self.agent_file())
            if self.run.record.has_own_base:
                shutil.copytree(checkpoint.parent / BASE_FOLDER, staging / BASE_FOLDER, dirs_exist_ok=True)
            with overriding(args, output_dir=str(staging), hub_strategy=strategy), self.saving_for_servers():
                self._push_from_checkpoint(str(checkpoint))
            for job in getattr(self.push_in_progress, "jobs", ()):
                job.add_done_callback(_report_upload)

    def _make_repository(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository if needed, and check its privacy, which the Hub leaves as it is if it exists."""
        if not self.is_world_process_zero():
            return
        private = self.args.hub_private_repo if private is None else private
        if self.hub_model_id is None:
            with overriding(self.args, hub_private_repo=private):
                super().init_hf_repo(token=token)
        if private and not model_info(str(self.hub_model_id), token=token or self.args.hub_token).private:
            raise ValueError(
                f"The repository {self.hub_model_id} exists and is public, but a private one was asked for. Make it "
                "private on the Hub, or choose another `hub_model_id`."
            )

    def _staging_folder(self) -> Path:
        """Return a folder for only the files to upload, since `Trainer` uploads its whole output folder."""
        # The folder's name is the repository's default name.
        staging = self.run.folder / "_hub" / self.run.folder.name
        staging.mkdir(parents=True, exist_ok=True)
        return staging


@contextmanager
def surviving_upload_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors and its HTTP library's have no common base.
        _warn_of_failed_upload(error)


def _is_refusal(error: Exception) -> bool:
    """Whether the Hub rejected the request, as opposed to being unreachable."""
    status = getattr(getattr(error, "response", None), "status_code", 500)
    return isinstance(error, ValueError) or (status < 500 and status != 429)


def _report_upload(job: Future) -> None:
    with surviving_upload_errors():
        job.result()


def _warn_of_failed_upload(error: BaseException) -> None:
    logger.warning(f"An upload to the Hub failed, and the model is saved only here. {type(error).__name__}: {error}")
