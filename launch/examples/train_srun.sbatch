#!/bin/bash
# Trains with one srun task for each GPU. The arguments are those of `normstack train`:
#
#   sbatch train_srun.sbatch 350m data.sources=/shared/data/web run.dir=/shared/runs/first
#
# Submit it with normstack's environment active. Before the time limit the run saves and the job requeues.
# Unlike `normstack submit`, it reads the config anew at each start, and a crash ends it.
#SBATCH --job-name=normstack
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# --wait: when one rank has left, the others do not hold the nodes for long.
srun --wait=15 --cpus-per-task="$SLURM_CPUS_PER_TASK" normstack train "$@"
status=$?

# 75 is "saved, run me again". A cancelled job saves too, but is no longer RUNNING.
if [[ $status == 75 && $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
