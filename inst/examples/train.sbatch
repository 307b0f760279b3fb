#!/bin/bash
# Submit with `sbatch train.sbatch`, adding such options as --gpus-per-node=4 or
# --nodes=2. When its time runs out, the job puts itself back in the queue, and
# goes on from its checkpoint. So does a cancelled job that you submit again.
#SBATCH --job-name=kerasfleet
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

# Several tasks open ports that have no password; see vignette("clusters"). If only
# people whom you trust can reach the nodes, allow that by uncommenting this line.
# export KERASFLEET_TRUSTED_NETWORK=true

# If the job is cancelled or preempted, stay until R has written its checkpoint.
trap : TERM

# srun passes Slurm's signals on to R, which a plain `Rscript` line would not get.
srun Rscript train.R
status=$?

# A fit or a fleet_map() that SIGUSR1 has ended exits with 138: 128 plus that
# signal's number.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
