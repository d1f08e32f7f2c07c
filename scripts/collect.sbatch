#!/bin/bash
# A collection that outlives pre-emption and time limits: sbatch scripts/collect.sbatch [key=value ...]
# Submit it from a folder that every node sees, with rlkernel on PATH and the API key in the environment.
#SBATCH --job-name=rlkernel
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600

rlkernel collect run_dir=datasets/level1 backend=cuda problems=kernelbench problems.level=1 \
    policy=openai search.rounds=5 budget.usd=500 grace_s=420 "$@" &
collect=$!

# Ten minutes before the time limit, let the calls in flight end, then queue again. Slurm requeues a pre-empted job.
trap 'requeue=1; kill -TERM "$collect"' USR1
trap 'kill -TERM "$collect"' TERM

# A signal ends `wait` early.
while kill -0 "$collect" 2>/dev/null; do
    wait "$collect"
done
wait "$collect"
status=$?

if [[ -n ${requeue:-} && $status -eq 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
