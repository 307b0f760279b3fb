# Whether a run was started by another run's callback, generator or loader.
#
# The mark is an environment variable, so that child processes have it too. It
# names the cluster, so that it does not hold for a new one that a callback starts.
is_inside_run <- function() {
  Sys.getenv("KERASFLEET_INSIDE_RUN") == cluster_identity()
}

cluster_identity <- function() {
  rlang::hash(Sys.getenv(c("TF_CONFIG", "SLURM_JOB_ID", "SLURM_STEP_ID")))
}

# NA removes the mark.
mark_inside_run <- function(identity) {
  if (is.na(identity)) {
    Sys.unsetenv("KERASFLEET_INSIDE_RUN")
  } else {
    Sys.setenv(KERASFLEET_INSIDE_RUN = identity)
  }
}
