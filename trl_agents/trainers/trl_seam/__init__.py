"""The one package that touches the private parts of TRL's `GRPOTrainer` and of transformers' `Trainer`.

`GRPOTrainer` keeps what it does well: loading models, PEFT, the reference model, distributed set-up, logging,
checkpoints and the Hub. Its batching assumes one completion for each prompt, so that part is bypassed.
"""

from trl_agents.trainers.trl_seam.loop import changed
from trl_agents.trainers.trl_seam.resuming import ResumingSeam
from trl_agents.trainers.trl_seam.saving import surviving_upload_errors
from trl_agents.trainers.trl_seam.weights import WeightsSeam

__all__ = ["GRPOSeam", "changed", "surviving_upload_errors"]


class GRPOSeam(ResumingSeam, WeightsSeam):
    """`GRPOTrainer`, with the loop, the access to weights and the saving that agents need."""
