#!/bin/bash
# Submit with `sbatch train.sbatch`, adding such options as --gpus-per-node=4 or
# --nodes=2. When its time runs out, the job puts itself back in the queue, and
# goes on from its checkpoint. So does a cancelled job that you submit again.
#SBATCH --job-name=kerasfleet
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

# Several tasks open ports that have no password; see vignette("clusters"). If only
# people whom you trust can use the nodes, allow that by uncommenting this line.
# export KERASFLEET_TRUSTED_NETWORK=true

# If the job is cancelled or preempted, stay until R has written its checkpoint.
trap : TERM

# Outside a fit, R answers SIGUSR1 by overwriting .RData. So Slurm warns only this
# script, which sends R a SIGTERM. If R does get SIGUSR1, it exits as a fit would.
is_late=false
trap is_late=true USR1
on_usr1='assign("sys.save.image", function(...) quit("no", 138), "Autoloads")'

srun Rscript -e "$on_usr1" -e 'source("train.R", print.eval = TRUE)' &
step=$!
while kill -0 "$step" 2>/dev/null; do
  if $is_late; then
    scancel --signal=TERM "$SLURM_JOB_ID"
  fi
  sleep 1
done
wait "$step"
status=$?

if [ "$status" -eq 138 ] || { $is_late && [ "$status" -ne 0 ]; }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
