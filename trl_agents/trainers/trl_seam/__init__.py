"""The one package that touches the private parts of TRL's `GRPOTrainer` and of transformers' `Trainer`.

`GRPOTrainer` keeps what it does well: loading models, PEFT, the reference model, distributed set-up, logging,
checkpoints and the Hub. Its batching assumes one completion for each prompt, so that part is bypassed.

Each module subclasses the previous one and adds one job: `loading`, `loop`, `checkpoints`, `saving`, `hub`.
"""

from trl_agents.trainers.trl_seam.hub import HubSeam as TRLSeam
from trl_agents.trainers.trl_seam.hub import surviving_upload_errors

__all__ = ["TRLSeam", "surviving_upload_errors"]
