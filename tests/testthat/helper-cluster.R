# Runs a block of code as each of several workers. `result` in it is saved, by rank.
start_cluster <- function(
  code,
  size = 2,
  hosts = rep("localhost", size),
  ranks = seq_len(size),
  folder = withr::local_tempdir(.local_envir = frame),
  prefixes = NULL,
  frame = parent.frame()
) {
  code <- rlang::enexpr(code)
  addresses <- toString(sprintf('"%s:%d"', hosts, local_ports(size, frame)))
  lapply(ranks, function(rank) {
    task <- sprintf('"task": {"type": "worker", "index": %d}', rank - 1)
    config <- sprintf('{"cluster": {"worker": [%s]}, %s}', addresses, task)
    start_script(
      {
        rank <- fleet_rank()
        result <- list()
        !!code
        saveRDS(result, paste0("result", rank))
      },
      folder = folder,
      log = paste0("log", rank),
      frame = frame,
      prefix = prefixes[[rank]],
      env = c(TF_CONFIG = config, R_USER_CONFIG_DIR = folder)
    )
  })
}

results_of <- function(workers, ranks = seq_along(workers)) {
  lapply(ranks, function(rank) {
    expect_script_succeeds(workers[[rank]])
    workers[[rank]]$read(paste0("result", rank))
  })
}

# What a fit left behind, whether or not it failed.
outcome_of <- function(model, ...) {
  said <- NULL
  error <- withCallingHandlers(
    tryCatch(fit_distributed(model, ...), kerasfleet_error = identity),
    message = function(condition) said <<- c(said, conditionMessage(condition))
  )
  failed <- inherits(error, "error")
  list(
    state = result_of(model),
    report = fit_report(),
    class = if (failed) class(error)[[1]],
    said = paste(c(said, if (failed) conditionMessage(error)), collapse = "\n")
  )
}
