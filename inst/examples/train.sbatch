#!/bin/bash
# Submit with `sbatch train.sbatch`, adding such options as --gpus-per-node=4 or
# --nodes=2. If the job is cancelled, preempted or out of time, submit it again:
# it goes on from its checkpoint.
#SBATCH --job-name=kerasfleet
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@60
#SBATCH --requeue

# srun passes Slurm's signals on to R, which a plain `Rscript` line would not get.
exec srun Rscript train.R
