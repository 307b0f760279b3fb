#' Evaluate a Keras model, or predict with it, on several devices
#'
#' These are [keras3::evaluate()] and `predict()` with the sources and the
#' guarantees of [fit_distributed()].
#'
#' @inheritSection fit_distributed What the model gets
#' @inheritSection fit_distributed Cost of starting a trainer
#' @inheritSection fit_distributed Errors
#' @inheritParams fit_distributed
#' @param object A Keras model. It must be compiled to be evaluated.
#' @param x The data, of any kind that [fit_distributed()] takes.
#' @param batch_size The rows in a batch of arrays. The default is 32, or
#'   what divides the rows into `steps` batches if that is given.
#' @param steps The number of batches. `NULL` or `-1` goes on to the end of the
#'   data.
#' @returns `evaluate_distributed()` returns a named list of the loss and the
#'   metrics.
#'
#'   `predict_distributed()` returns an array, or a list of them, with the rows
#'   in order.
#'
#'   After Ctrl-C with `fleet_control(on_interrupt = "return")`, they return
#'   `NULL` and the rows so far.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' model <- keras_model_sequential(3) |> layer_dense(1)
#' model |> compile(loss = "mse", metrics = "mae")
#' x <- matrix(rnorm(15), 5)
#'
#' model |> evaluate_distributed(x, rnorm(5))
#' model |> predict_distributed(x)
#' @export
evaluate_distributed <- function(
  object,
  x = NULL,
  y = NULL,
  ...,
  batch_size = NULL,
  verbose = getOption("keras.verbose", default = "auto"),
  sample_weight = NULL,
  steps = NULL,
  callbacks = NULL,
  devices = NULL,
  control = fleet_control()
) {
  arguments <- common_arguments(rlang::enexprs(...), object, callbacks, verbose, devices, control)
  data <- describe_data(
    "evaluation",
    x,
    y,
    sample_weight,
    as_batch_size(batch_size),
    as_steps(steps)
  )
  logs <- drive_one_pass("evaluate", object, arguments, data)
  if (in_tfruns() && !is.null(logs)) {
    tfruns::write_run_metadata("evaluation", unlist(logs))
  }
  logs
}

#' @rdname evaluate_distributed
#' @export
predict_distributed <- function(
  object,
  x,
  ...,
  batch_size = NULL,
  verbose = getOption("keras.verbose", default = "auto"),
  steps = NULL,
  callbacks = NULL,
  devices = NULL,
  control = fleet_control()
) {
  arguments <- common_arguments(rlang::enexprs(...), object, callbacks, verbose, devices, control)
  data <- describe_data(
    "prediction",
    if (!missing(x)) x,
    NULL,
    NULL,
    as_batch_size(batch_size),
    as_steps(steps)
  )
  drive_one_pass("predict", object, arguments, data)
}

# Runs an evaluation or a prediction, and returns its logs or its predictions.
drive_one_pass <- function(job, object, arguments, data, call = caller_env()) {
  warn_if_batched(data, data$core$batch_size, "batch_size")
  arguments$data <- data$core
  arguments <- within_limits(arguments, object)
  sources <- if (!is.null(data$source)) rlang::set_names(list(data$source), data$core$value)
  drive(job, object, arguments, sources, new_display(arguments$verbose), call = call)$value
}
