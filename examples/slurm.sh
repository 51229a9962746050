#!/bin/bash
# Submit with: sbatch slurm.sh. Five minutes before its time limit the job saves, and queues itself again.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue

out=runs/job-$SLURM_JOB_ID  # on a file system that all the nodes share
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The signal goes to covey's processes alone: torchrun would give them only 30 seconds to save.
stop() {
    again=1
    srun --overlap --nodes=1 --ntasks=1 pkill -TERM --newest --full -- "[-]u -m covey train .* --out $out$"
}
trap stop USR1

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-endpoint "$first:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m covey train run.yaml --parallel fsdp --out "$out" &
wait $!
status=$?
if [[ $again ]]; then
    wait
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
