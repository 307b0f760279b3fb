#' Train a Keras model on several devices
#'
#' `fit_distributed()` is [keras3::fit()] for several GPUs or machines. The
#' model is traced, R code and all: its steps are recorded for TensorFlow or JAX.
#' A separate process, the trainer, runs those and never calls back into R. The
#' model needs no `strategy$scope()`.
#'
#' R code in a model thus runs while a step is traced, and not for each batch. A
#' step may be traced again: for a new shape of batch, for a loss that needs the
#' whole batch, or after the model is compiled again.
#'
#' Each batch is split by rows over the replicas, which together make the
#' update that one device would. A step that cannot be split so runs on one
#' device, with a message. `vignette("moving-from-fit")` is the place to start,
#' and the sections below have the rules for each case.
#'
#' @section What the model gets:
#' Your code is shown each batch in the shapes and types that `fit()` shows it.
#' Only where `fit()` would fail is a batch cast to floats, given an axis of
#' length one, or turned from a data frame into a matrix. A sparse matrix is
#' made dense one batch at a time. Unnamed targets pair with outputs as in Keras,
#' which takes named outputs in alphabetical order. A named element that the
#' model has no use for is passed over, with a warning.
#'
#' Factors count from 0, an optional input may be `NULL`, and a model that
#' declares no inputs gets a data frame as a list of columns.
#'
#' If the model has a method `preprocess_samples()`, as a KerasHub task does,
#' each batch goes through it once, on this session's CPU. Give pairs of texts as
#' `list(first, second)` or `tuple(first, second)`. The method gets text as a
#' string tensor on TensorFlow, and as a list of strings on JAX.
#'
#' [keras3::config_set_max_epochs()] and
#' [keras3::config_set_max_steps_per_epoch()] hold.
#'
#' @section Cost of starting a trainer:
#' Each call of `fit_distributed()`, `evaluate_distributed()` or
#' `predict_distributed()` starts its own trainer, a process that imports
#' the backend. That takes about 3 seconds on TensorFlow and 1 on JAX, which adds
#' up over many short calls. The calls inside [with_fleet()] share one trainer.
#'
#' @section Errors:
#' Every error has the class `kerasfleet_error`, and one that gives its cause:
#'
#' * `kerasfleet_error_argument`: an argument cannot be used.
#' * `kerasfleet_error_generator`: a generator or a [batch_source()] failed.
#' * `kerasfleet_error_batch`: a batch cannot be used.
#' * `kerasfleet_error_model`: the model cannot be used, or its code failed. An
#'   error in a callback also has the class `kerasfleet_error_callback`.
#' * `kerasfleet_error_divergence`: a step left the training state not finite. See
#'   `on_nan` in [fleet_control()].
#' * `kerasfleet_error_trainer`: the trainer failed, and was not recovered, or
#'   there are too few file descriptors.
#' * `kerasfleet_error_launcher`: the `launcher` of [fleet_control()] did not lead to a
#'   Python that can train. This is also a `kerasfleet_error_trainer`.
#' * `kerasfleet_error_fork`: this is a fork of a session that has started JAX.
#' * `kerasfleet_error_checkpoint`: a checkpoint cannot be resumed or written.
#' * `kerasfleet_error_python`: Python is older than 3.10.
#' * `kerasfleet_error_loader`: a loader, which is a process of a
#'   [batch_source()], could not be started or set up, or three died or froze on
#'   the same batch.
#' * `kerasfleet_error_variable`: the code of a loader or of [fleet_map()] read a
#'   variable that was not sent to it.
#' * `kerasfleet_error_setup`: the `.setup` of [fleet_map()] failed.
#' * `kerasfleet_error_temporary_folder`: the temporary folder is gone, full or
#'   read-only.
#' * `kerasfleet_error_process`, `kerasfleet_error_unfinished`: the result of an
#'   item of [fleet_map()] that lost three processes, or was interrupted.
#' * `kerasfleet_error_internal`: a bug in kerasfleet.
#'
#' An error in your own code is the error's `parent`. A `_loader` or
#' `_temporary_folder` error that arises while a batch is awaited is the `parent`
#' of a `_generator` error. The model keeps the steps before the error, and
#' [fit_report()] has the history.
#'
#' @param object A compiled Keras model. It is updated in place, with its
#'   optimizer.
#' @param x The training data: an array, a sparse matrix, a data frame or a list
#'   of them; a function that returns the next batch, as `list(x, y)` or
#'   `list(x, y, sample_weight)`, and `NULL` to end an epoch; a
#'   [batch_source()]; a [generator_dataset()] or any other dataset of
#'   tfdatasets; a Python iterator; or a Keras `PyDataset`.
#' @param y,sample_weight Targets and weights, if `x` is arrays.
#' @param ... Must be empty.
#' @param batch_size,validation_batch_size The rows in a batch of arrays, before
#'   it is split over the replicas, and over a cluster's workers. The default is
#'   32, or what divides the rows into `steps_per_epoch` or `validation_steps`
#'   batches if that is given. A dataset makes its own batches.
#' @param epochs The number of the last epoch.
#' @param callbacks Keras callbacks. They run in this session, on `object`.
#' @param validation_split The fraction of arrays, from their end, to validate
#'   on.
#' @param validation_data `list(x, y)`, `list(x, y, sample_weight)`, or any
#'   source of batches that `x` takes.
#' @param shuffle Whether to shuffle the rows of arrays, or the batches of a
#'   `PyDataset`, for each epoch.
#' @param class_weight Weights for the loss, named by class from `"0"`.
#' @param initial_epoch The number of the first epoch, from 1.
#' @param steps_per_epoch,validation_steps The batches in an epoch and in a
#'   validation. `NULL` or `-1` goes on to the end of the data.
#' @param validation_freq Validate after every so many epochs, or after the
#'   epochs in a vector.
#' @param verbose `0` is silent, `1` shows a progress bar and `2` a line for
#'   each epoch. `"auto"` shows a bar on a console, and lines in a log.
#' @param view_metrics Whether to plot the metrics live. `"auto"` does so in
#'   RStudio.
#' @param devices A number of GPUs or, on a machine with none, of CPU replicas;
#'   or names such as `c("GPU:0", "GPU:2")`. `NULL` is the devices of the
#'   strategy in whose scope the model was built, else every GPU, else one CPU.
#'   The most is 64 on each worker, so the numbers in names go up to 63.
#' @param checkpoint A folder for checkpoints. If it has one of the same fit,
#'   the fit resumes from there. One of another fit is an error, unless
#'   `resume` in [fleet_control()] says otherwise. See `vignette("checkpoints")`,
#'   [checkpoints] and [load_checkpoint()].
#' @param seed A whole number that makes shuffling, dropout and the random
#'   numbers of a [batch_source()] repeatable. The initial weights and a
#'   generator's own random numbers follow [keras3::set_random_seed()]. On CPUs
#'   two runs are then the same bit for bit. On GPUs that may also need the
#'   remedy `"deterministic"`; see [fleet_control()].
#' @param control Settings from [fleet_control()].
#' @returns A `keras_training_history` of the finished epochs, invisibly.
#' @seealso [evaluate_distributed()], [predict_distributed()], [with_fleet()]
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' model <- keras_model_sequential(10) |>
#'   layer_dense(16, activation = "relu") |>
#'   layer_dense(1)
#' model |> compile(optimizer = "adam", loss = \(y, pred) op_abs(y - pred))
#'
#' batches <- function() {
#'   x <- matrix(rnorm(320), 32)
#'   list(x, rowSums(x))
#' }
#' history <- model |>
#'   fit_distributed(batches, steps_per_epoch = 100, epochs = 3)
#' history
#' @export
fit_distributed <- function(
  object,
  x = NULL,
  y = NULL,
  ...,
  batch_size = NULL,
  epochs = 1L,
  callbacks = NULL,
  validation_split = 0,
  validation_data = NULL,
  shuffle = TRUE,
  class_weight = NULL,
  sample_weight = NULL,
  initial_epoch = 1L,
  steps_per_epoch = NULL,
  validation_steps = NULL,
  validation_batch_size = NULL,
  validation_freq = 1L,
  verbose = getOption("keras.verbose", default = "auto"),
  view_metrics = getOption("keras.view_metrics", default = "auto"),
  devices = NULL,
  checkpoint = NULL,
  seed = NULL,
  control = fleet_control()
) {
  arguments <- list(
    epochs = as_count(epochs, min = 0, null_ok = FALSE),
    initial_epoch = max(as_count(initial_epoch, min = 0) - 1L, 0L),
    validation_split = as_fraction(validation_split),
    validation_freq = as_frequency(validation_freq),
    seed = as_seed(seed),
    checkpoint = path_for_core(as_folder(checkpoint))
  )
  batch_size <- as_batch_size(batch_size)
  steps <- as_steps(steps_per_epoch)
  validation_batch_size <- as_batch_size(validation_batch_size)
  validation_size <- validation_batch_size %||% batch_size
  validation_steps <- as_steps(validation_steps)
  mixing <- list(
    shuffle = identical(shuffle, "batch") || as_truth(shuffle),
    class_weight = as_class_weight(class_weight)
  )
  if (!is.null(class_weight) && !is.null(sample_weight)) {
    abort_argument("Give {.arg class_weight} or {.arg sample_weight}, not both.")
  }
  arguments <- c(
    arguments,
    common_arguments(rlang::enexprs(...), object, callbacks, verbose, devices, control)
  )
  view <- as_view_metrics(view_metrics, arguments$verbose, arguments$epochs)

  training <- describe_data("training", x, y, sample_weight, batch_size, steps)
  validation <- if (!is.null(validation_data)) {
    describe_validation(validation_data, validation_size, validation_steps)
  } else if (arguments$validation_split > 0) {
    describe_split(training, validation_size, validation_steps)
  }
  warn_if_batched(training, batch_size, "batch_size")
  warn_if_batched(validation, validation_batch_size, "validation_batch_size")
  arguments$data <- c(training$core, mixing)
  arguments$validation <- validation$core
  arguments <- within_limits(arguments, object)
  arguments$callbacks <- with_run_logs(arguments$callbacks, object)
  sources <- c(training = list(training$source), validation = list(validation$source))
  if (!is.null(checkpoint)) {
    note_own_folder(checkpoint)
    arguments$r_state <- checkpoint_state(arguments$callbacks, sources)
  }

  result <- drive(
    "fit",
    object,
    arguments,
    sources = sources,
    display = new_display(
      arguments$verbose,
      arguments$epochs,
      metrics_recorder(view, arguments$epochs)
    ),
    has_viewer = view
  )
  record_run(object, arguments)
  invisible(result$report$history)
}

as_fraction <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  force(arg)
  x <- from_python(x) %||% 0
  if (isFALSE(x)) {
    return(0)
  }
  if (!is_number(x) || x < 0 || x >= 1) {
    abort_must_be(x, "at least 0 and below 1", arg = arg, call = call)
  }
  as.double(x)
}

as_frequency <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  force(arg)
  x <- from_python(x) %||% 1L
  epochs <- lapply(x, as_count, null_ok = FALSE, arg = arg, call = call)
  if (length(epochs) == 1 && !is.list(x)) epochs[[1]] else unname(epochs)
}

describe_split <- function(training, batch_size, steps, call = caller_env()) {
  if (training$core$kind != "arrays") {
    abort_argument(
      c(
        "{.arg validation_split} only works if {.arg x} is arrays.",
        i = "Give {.arg validation_data} instead."
      ),
      call = call
    )
  }
  list(core = list(kind = "split", batch_size = batch_size, steps = steps))
}
