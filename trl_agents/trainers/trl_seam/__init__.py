"""The one package that touches the private parts of TRL's `GRPOTrainer` and of transformers' `Trainer`.

`GRPOTrainer` keeps what it does well: loading models, PEFT, the reference model, distributed set-up, logging,
checkpoints and the Hub. Its batching assumes one completion for each prompt, so that part is bypassed.
"""

from trl_agents.trainers.trl_seam.seam import GRPOSeam, changed
from trl_agents.trainers.trl_seam.uploads import surviving_upload_errors

__all__ = ["GRPOSeam", "changed", "surviving_upload_errors"]
