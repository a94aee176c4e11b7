#!/bin/bash
# Prepares one corpus on several machines. The arguments are those of `normstack prepare`:
#
#   sbatch --array=0-15 prepare_array.sbatch /shared/fineweb --out /shared/data/web
#
# Submit it with normstack's environment active, and number the array from 0 without gaps.
# If tasks fail or run out of time, submit the same whole array again: finished parts return at once.
#SBATCH --job-name=normstack-prepare
#SBATCH --array=0-7
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

exec normstack prepare \
    --workers "${SLURM_CPUS_PER_TASK:-1}" \
    --parts "${SLURM_ARRAY_TASK_COUNT:?submit this script with sbatch}" \
    --part "$SLURM_ARRAY_TASK_ID" \
    "$@"
