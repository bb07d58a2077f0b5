#!/bin/bash
# Trains on two nodes, and goes back into the queue until the run has finished:
#   sbatch slurm.sh BUNDLE DATA RUN [--SETTING VALUE ...]
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=32
#SBATCH --time=04:00:00 --signal=B:USR1@180 --requeue --open-mode=append

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Three minutes before the limit, the run is asked to save itself.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv_backend c10d --rdzv_endpoint "$head:29500" --rdzv_id "$SLURM_JOB_ID" \
    -m monai.bundle run training --config_file "$1/configs/train.yaml" \
    --dataset_dir "$2" --output_dir "$3" "${@:4}" &
wait $!
status=$?

if [ -n "$out_of_time" ]; then
    wait
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit $status
