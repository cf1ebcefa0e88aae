#!/bin/bash
# sbatch accelerate_configs/slurm.sbatch train_cosmos25_t2w.py --dataset_name CACHE --output_dir RUN ...
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@600

# Slurm starts the ranks itself. A launcher in between would swallow the signal and the exit status.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
export ACCELERATE_USE_FSDP=${ACCELERATE_USE_FSDP:-true} FSDP_VERSION=2 # false gives DDP

srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python "$@"' rank \
    "$@" --resume_from_checkpoint latest
status=$?

# 75: saved and stopped on the signal. 138: the signal came before the first step, with nothing to save.
if [[ $status == 75 || $status == 138 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
