# Whether this run was started by another run's callback, generator or loader.
#
# A run marks itself in an environment variable, which child processes inherit. The value
# identifies the cluster, so the workers of a new cluster that a callback starts do not count
# as being inside the run.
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
