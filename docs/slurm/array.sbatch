#!/bin/bash
#SBATCH --job-name=wsilab --array=0-19 --cpus-per-task=8 --mem=32G --gres=gpu:1 --time=12:00:00 --requeue
# Usage, with wsilab's environment active: sbatch array.sbatch COHORT DIR [-p NAME VALUE]...
set -euo pipefail

distributions=(1:1:1 7:1:1)
distribution=${distributions[SLURM_ARRAY_TASK_ID % ${#distributions[@]}]}
seed=$((SLURM_ARRAY_TASK_ID / ${#distributions[@]} + 1))
notebook=$(python -c 'from wsilab.studies.notebooks import lab_notebook; print(lab_notebook("study"))')

export WSILAB_THREADS=$SLURM_CPUS_PER_TASK WSILAB_PLAIN_PROGRESS=1
papermill "$notebook" "run-$SLURM_ARRAY_JOB_ID-$SLURM_ARRAY_TASK_ID.ipynb" --log-output --no-progress-bar \
  -r cohort "$1" -r out "$2" -r distribution "$distribution" -p seed "$seed" -p preset paper "${@:3}"
