#!/bin/bash
# Segment an archive as a Slurm array. It needs no Ray, no open port and no network.
#
#   sbatch cluster/slurm_array.sh IN OUT [OPTION...]
#
# Activate the environment that has jaxvessel first. For GPUs, add --gres=gpu:1 after sbatch.
# If a task fails or runs out of time, submit the same line again: only what is missing is done.
#SBATCH --job-name=jaxvessel
#SBATCH --array=0-19
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

# To repeat part of an array, as with --array=3,7, set SHARDS to the size of the whole.
shard="$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"

# With exec, Slurm's SIGTERM reaches jaxvessel, which saves its tables before it stops.
exec jaxvessel segment "$1" -o "$2" --shard "$shard" "${@:3}"
