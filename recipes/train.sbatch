#!/bin/bash
# A recipe on one SLURM node, which goes on from its last checkpoint after pre-emption or the time limit:
#   sbatch --gpus-per-node 4 recipes/train.sbatch OUTPUT_DIR recipes/shadow_alfworld.py [the recipe's flags]
# Submit it from the repository, with its environment activated. $ACCELERATE_CONFIG replaces ZeRO-3.
#SBATCH --nodes=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-gpu=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u
output_dir=${1:?Name the output folder, and then the recipe.}
shift

accelerate launch --config_file "${ACCELERATE_CONFIG:-accelerate_configs/zero3.yaml}" \
    --num_processes "$SLURM_GPUS_ON_NODE" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    "$@" --output_dir "$output_dir" --resume_from_checkpoint True &
launcher=$!

# The ranks get the signal, and write a checkpoint. The launcher would give them only 30 seconds for that.
stop() {
    pkill -TERM -P "$launcher" || kill -TERM "$launcher"
    wait "$launcher"
}
# SLURM requeues a pre-empted job by itself, but not one that reaches its time limit.
trap 'stop; exit 143' TERM
trap 'stop; scontrol requeue "$SLURM_JOB_ID"; exit' USR1

# The SIGTERM that begins a pre-emption's grace time goes to job steps only. This step passes it on to the script.
# The launcher is no step itself, because it would get the signal too, and kill its ranks 30 seconds later.
srun --ntasks=1 --overlap bash -c "trap 'kill -TERM $$; exit' TERM; while kill -0 $$; do sleep 1; done" 2>/dev/null &
wait "$launcher"
