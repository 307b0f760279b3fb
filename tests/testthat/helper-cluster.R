# Runs a block of code as each of several workers. `result` in it is saved, by rank.
start_cluster <- function(
  code,
  size = 2,
  hosts = rep("localhost", size),
  ranks = seq_len(size),
  folder = withr::local_tempdir(.local_envir = frame),
  prefixes = NULL,
  trusted = "true",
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
      env = c(TF_CONFIG = config, R_USER_CONFIG_DIR = folder, KERASFLEET_TRUSTED_NETWORK = trusted)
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

# Its layer `counts` counts down, by one, for each time that a row of `diag(rows)` is trained.
counting_model <- function(rows) {
  keras3::set_random_seed(1)
  input <- keras3::keras_input(rows)
  counts <- keras3::layer_dense(
    input,
    1,
    use_bias = FALSE,
    kernel_initializer = "zeros",
    name = "counts"
  )
  noisy <- keras3::layer_dropout(keras3::layer_batch_normalization(input), 0.5)
  model <- keras3::keras_model(input, counts + 0 * keras3::layer_dense(noisy, 1))
  loss <- keras3::loss_mean_absolute_error(reduction = "sum")
  keras3::compile(model, keras3::optimizer_sgd(1), loss)
  model
}

# Returns how often each row has been trained.
fit_counting <- function(model, rows, ...) {
  fit_distributed(model, diag(rows), rep(-100, rows), batch_size = 4, epochs = 2, seed = 1, ...)
  -as.vector(keras3::get_weights(keras3::get_layer(model, "counts"))[[1]])
}
