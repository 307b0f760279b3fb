# Starts Keras with three CPU devices, so that most tests can keep their trainer
# on a thread and spare the start of a process. Off CRAN, a missing backend
# is an error, not a skip.
use_keras <- function(frame = parent.frame()) {
  testthat::skip_on_cran()
  if (!isNamespaceLoaded("keras3") || !reticulate::py_available()) {
    Sys.setenv(TF_CPP_MIN_LOG_LEVEL = "2")
    reticulate::py_require(c("tensorflow", if (on_jax()) "jax"))
    if (on_jax()) {
      reticulate::import("jax")$config$update("jax_num_cpu_devices", 3L)
    } else {
      config <- reticulate::import("tensorflow")$config
      config$set_logical_device_configuration(
        config$list_physical_devices("CPU")[[1]],
        rep(list(config$LogicalDeviceConfiguration()), 3)
      )
    }
  }
  suppressPackageStartupMessages(library(keras3))
  if (!identical(frame, globalenv())) {
    local_deadline(300, frame) # A script gets its deadline from the test that starts it.
  }
}

# Makes a fit that would hang fail instead, by an error in the core's next line. The error comes
# again every two seconds, since a failed fit first waits for its trainer's last steps.
local_deadline <- function(seconds, frame = parent.frame()) {
  deadline <- reticulate::import_from_path("deadline", testthat::test_path("fixtures"))
  deadline$set_to(seconds)
  withr::defer(deadline$set_to(0), frame)
}

# The search for the rows behind a divergence has a time limit, which a busy machine can reach.
local_patient_search <- function(frame = parent.frame()) {
  inspection <- import_core("kerasfleet.program.inspection")
  before <- inspection$`_SEARCH_SECONDS`
  inspection$`_SEARCH_SECONDS` <- 120
  withr::defer(inspection$`_SEARCH_SECONDS` <- before, frame)
}

tf_module <- function() reticulate::import("tensorflow")

on_thread <- function(...) fleet_control(isolation = "session", ...)

fit_here <- function(model, ..., devices = 2, control = on_thread()) {
  fit_distributed(model, ..., devices = devices, control = control)
}

# The same model each time. `middle` makes further layers.
small_model <- function(middle = function(x) x, loss = "mse", optimizer = "adam", ...) {
  keras3::set_random_seed(1)
  inputs <- keras3::keras_input(4)
  hidden <- middle(keras3::layer_dense(inputs, 5, activation = "tanh"))
  model <- keras3::keras_model(inputs, keras3::layer_dense(hidden, 1))
  keras3::compile(model, optimizer = optimizer, loss = loss, ...)
  model
}

# Numbers that look random, without touching the random stream.
numbers <- function(..., from = 0) {
  array(sin((from + seq_len(prod(...)))^2), c(...))
}

some_batches <- function(rows = c(7, 8, 1, 5)) {
  Map(
    function(n, i) list(numbers(n, 4, from = 50 * i), numbers(n, 1, from = i)),
    rows,
    seq_along(rows)
  )
}

joined <- function(batches) {
  lapply(1:2, function(part) do.call(rbind, lapply(batches, `[[`, part)))
}

# A generator that yields `batches` and then NULL, over and over.
replaying <- function(batches, end = TRUE) {
  i <- 0
  function() {
    i <<- i %% (length(batches) + end) + 1
    if (i <= length(batches)) batches[[i]]
  }
}

cycling <- function(batches = some_batches()) replaying(batches, end = FALSE)

train_on_each <- function(model, batches) {
  for (batch in batches) {
    do.call(keras3::train_on_batch, c(list(model), unname(batch)))
  }
  model
}

flat_weights <- function(model) unlist(keras3::get_weights(model))

expect_same_weights <- function(model, reference, tolerance = 1e-5) {
  testthat::expect_lte(max(abs(flat_weights(model) - flat_weights(reference))), tolerance)
}

steps_taken <- function(model) as.integer(as.array(model$optimizer$iterations))
