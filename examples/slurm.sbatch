#!/bin/bash
# Trains a recipe under Slurm, from an environment in which torch-5d is installed:
#
#     sbatch --nodes 16 examples/slurm.sbatch llama3-70b --job.dump_folder /shared/llama3-70b
#
# Ten minutes before the time limit the run saves and stops. Submit it again, and it goes on.

#SBATCH --job-name=torch-5d
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -eu
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Seconds that the ranks get after SIGTERM, to end their step and save it.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "${hosts%%$'\n'*}:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m torch_5d train "$@"
