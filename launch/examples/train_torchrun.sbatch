#!/bin/bash
# Trains with one torchrun on each node. Give the run's folder, then the arguments of `normstack train`:
#
#   sbatch train_torchrun.sbatch /shared/runs/first 350m data.sources=/shared/data/web
#
# Submit it with normstack's environment active. Before the time limit the run saves and the job requeues.
# Unlike `normstack submit`, it reads the config anew at each start, and a crash ends it.
#SBATCH --job-name=normstack
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run=${1:?give the folder of the run first}
shift
arguments=("$@" "run.dir=$run")
record_before=$(cat "$run/run.json" 2>/dev/null)

# This script runs on the first node. Jobs may share that node, so ask it for a free port.
port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')

# Slurm signals the ranks itself. torchrun must ignore USR1, or it would die or cut the save short.
# It also reads its arguments as templates, in which $ is written $$.
srun --wait=15 --cpus-per-task="$SLURM_CPUS_PER_TASK" env --ignore-signal=USR1 \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$(hostname):$port" --rdzv-id="$SLURM_JOB_ID" \
    -m normstack train "${arguments[@]//\$/\$\$}"
status=$?

# torchrun exits 1 for every status but 0, so ask the run's record whether this attempt stopped on request.
# A cancelled job saves too, but is no longer RUNNING.
record=$(cat "$run/run.json" 2>/dev/null)
if [[ $record != "$record_before" && $record == *'"state": "stopped"'* &&
    $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
