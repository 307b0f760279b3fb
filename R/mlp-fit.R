#' Neural networks for tables, as an engine of parsnip
#'
#' `parsnip::mlp() |> parsnip::set_engine("kerasfleet")` fits a network for
#' regression or classification with [fit_distributed()], on either backend.
#' `kerasfleet_mlp()` is the function that parsnip calls. Give its arguments from
#' `hidden_units` to `learn_rate` to `mlp()`, and the later ones to `set_engine()`.
#' See `vignette("tidymodels")`. The engine needs parsnip 1.6.1 and tune 2.1.0, or later.
#'
#' The network has dense layers, each followed by dropout, and is trained by Adam.
#' Its loss is the mean squared error or the cross-entropy. [set.seed()] makes the
#' result repeatable. A fit that diverges is an error.
#'
#' @section Your own network:
#' `model` is called with the number of inputs and the number of outputs, which for
#' classification is that of the classes. It also gets each argument that it names,
#' among those of `mlp()`, `batch_size` and `...`. To give one that would have no
#' effect is an error. For classes, it may return logits, or the probabilities of a
#' softmax or of sigmoids. Each row's probabilities are made to sum to 1.
#'
#' By default, its data is scaled only where that changes nothing that the network
#' can express. The predictors are scaled if they go only into dense layers that have
#' a bias, no constraint and fresh weights. The outcome is scaled if a linear layer of
#' that kind is the last, and the loss is the mean squared or absolute error.
#'
#' A model that comes back compiled keeps its loss, its metrics and its optimizer.
#' That gets `learn_rate` only if you have given one. The loss gets classes as one
#' column for each, unless it is Keras's sparse cross-entropy.
#'
#' @section Shorter fits:
#' `parsnip::multi_predict(epochs =)` gives the predictions that a fit with fewer
#' `epochs` would. So tune fits once for all values of `epochs`, and that fit keeps
#' the weights of those alone. Any other fit keeps those of every epoch if they take
#' at most 32 MB, and otherwise of as many evenly spaced epochs as do. With
#' `stop_iter`, only an epoch that improved needs any.
#'
#' One fit cannot serve a shorter one if `model` or a callback goes by `epochs`, or if
#' the weights are averaged at the end. Each value that tune or `keep_epochs` asks for
#' then gets a fit of its own.
#'
#' @section Saving:
#' A fit is a plain R object, which [saveRDS()] keeps whole, and which later releases
#' will read. It holds the model's `.keras` file, and loads that in Keras's safe mode,
#' on either backend. If that is not possible, as for a layer written in R, it calls
#' `model` again and sets the weights. For that it holds the variables, functions and
#' classes that `model` names, except Python objects. tune's workers get them too.
#' Predictions are made in the session, and start no trainer.
#'
#' @inheritParams fit_distributed
#' @param x A data frame or a matrix of predictors with named columns: numbers,
#'   logicals, dates or times. A date and a time may stand for each other in new data.
#'   A sparse matrix is made dense, and may have up to `2^28` cells.
#' @param y A factor, or else a vector, a matrix or a data frame of numbers.
#' @param weights Case weights. Integers, as which parsnip passes frequency weights,
#'   stand for repeated rows. Of other weights only the ratios matter.
#' @param class_weights What each class's loss is multiplied by: a number for each
#'   level, in their order or by their names, or one number for the rarest class.
#' @param hidden_units The units of each hidden layer.
#' @param penalty What the sum of the layers' squared weights is multiplied by, before
#'   it is added to the loss. `NULL` is a tenth of the predictors for each row, and at most 0.1,
#'   since a wide or short table overfits sooner.
#' @param dropout The share of each hidden layer's units that a step leaves out.
#' @param epochs The most passes over the data.
#' @param activation The name of a Keras activation, or one for each hidden layer.
#' @param learn_rate The learning rate.
#' @param batch_size The rows in a batch.
#' @param validation The share of the rows, drawn at random, that are held out to
#'   validate on. `NULL` is 0.1 with `stop_iter`, and otherwise 0.
#' @param stop_iter The epochs without improvement after which the fit stops. It then
#'   has the weights of its best epoch. That goes by the loss of the validation rows,
#'   or else of the training rows. `NULL` trains all `epochs`.
#' @param model A function that returns a Keras model; see below.
#' @param normalize Whether each predictor and each numeric outcome is centred and
#'   scaled for the network. Predictions are in the outcome's units, and the history
#'   is in the network's. `NULL` is `TRUE`, except for your own `model`; see below.
#' @param keep_epochs The epochs that `multi_predict()` is to serve, whatever their
#'   size. `integer()` makes the smallest fit. For `NULL`, see below.
#' @param ... Further arguments for `model`, by name.
#' @returns An object of class `kerasfleet_mlp`, which `parsnip::extract_fit_engine()`
#'   gives. Its `history` is that of [fit_distributed()], and `plot()` draws it.
#'   `extract_keras_model()` returns a copy of the Keras model, whose inputs and outputs
#'   are the scaled ones.
#' @seealso [fleet_daemons()], to tune in parallel.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true") && rlang::is_installed("parsnip")
#' library(parsnip)
#' set.seed(1)
#' network <- mlp("classification", hidden_units = c(16, 8), epochs = 30) |>
#'   set_engine("kerasfleet") |>
#'   fit(Species ~ ., iris)
#' network
#' predict(network, iris[c(1, 51, 101), ], type = "prob")
#' @export
kerasfleet_mlp <- function(
  x,
  y,
  ...,
  weights = NULL,
  hidden_units = 32,
  penalty = NULL,
  dropout = 0,
  epochs = 100,
  activation = "relu",
  learn_rate = 0.002,
  batch_size = 32,
  validation = NULL,
  stop_iter = NULL,
  devices = NULL,
  control = fleet_control(),
  callbacks = NULL,
  model = NULL,
  normalize = NULL,
  keep_epochs = NULL,
  verbose = 0,
  class_weights = NULL
) {
  check_tidymodels("parsnip")
  keep_epochs <- if (!is.null(keep_epochs)) as_counts(keep_epochs, empty_ok = TRUE)
  keep_epochs <- unique(c(keep_epochs, attr(epochs, "submodels")))
  normalize <- if (!is.null(normalize)) as_flag(normalize)
  settings <- list(
    hidden_units = as_counts(hidden_units),
    penalty = if (!is.null(penalty)) as_rate(penalty, zero_ok = TRUE),
    dropout = as_fraction(dropout),
    epochs = as_counts(epochs, single = TRUE),
    activation = as_names(activation),
    learn_rate = as_rate(learn_rate),
    batch_size = as_counts(batch_size, single = TRUE)
  )
  stop_iter <- if (!is.null(stop_iter)) as_counts(stop_iter, single = TRUE)
  validation <- as_fraction(validation %||% if (!is.null(stop_iter)) 0.1, arg = "validation")
  as_control(control)
  as_devices(devices)
  given <- names(match.call())
  data <- mlp_data(x, y, weights, validation, class_weights)
  settings$penalty <- settings$penalty %||%
    signif(0.1 * min(1, ncol(data$x) / length(data$training)), 2)
  design <- network_design(model, settings, given, list(...))
  check_not_forked()

  seed <- sample.int(.Machine$integer.max, 1)
  callbacks <- as_callbacks(callbacks)
  if (!is.null(stop_iter)) {
    monitor <- if (validation > 0) "val_loss" else "loss"
    stopping <- keras3::callback_early_stopping(
      monitor,
      patience = stop_iter,
      restore_best_weights = TRUE
    )
    callbacks <- c(callbacks, list(stopping))
  }
  control$on_interrupt <- "signal" # Otherwise half a fit would pass for a whole one.
  call <- rlang::current_env()
  train <- function(epochs, kept) {
    if (!is.null(design$arguments[["epochs"]])) {
      design$arguments$epochs <- epochs
    }
    network <- new_network(design, data, settings, "learn_rate" %in% given, normalize, seed, call)
    keeper <- epoch_keeper(network$model, callbacks, epochs, kept)
    history <- train_network(
      network,
      batch_size = settings$batch_size,
      epochs = epochs,
      callbacks = c(callbacks, list(keeper$callback)),
      verbose = verbose,
      devices = devices,
      seed = seed,
      control = control,
      call = call
    )
    list(network = network, history = history, shorter = keeper$finish())
  }
  stream <- globalenv()$.Random.seed
  can_serve <- !goes_by_epochs(design, callbacks)
  longest <- train(settings$epochs, if (can_serve) keep_epochs else integer())
  shorter <- if (can_serve) longest$shorter
  unserved <- if (is.null(shorter)) keep_epochs[keep_epochs < settings$epochs]
  refits <- lapply(rlang::set_names(as.integer(unserved)), function(epochs) {
    keeping_random_stream({
      random_stream_access()[[2]](stream)
      train(epochs, integer())$network$model$get_weights()
    })
  })
  new_mlp_fit(longest$network, design, settings, longest$history, shorter, refits)
}

train_network <- function(network, batch_size, ..., call = caller_env()) {
  data <- network$data
  training <- keras_arrays(network, data, data$training, batch_size)
  validation <- if (length(data$validation)) {
    keras_arrays(network, data, data$validation, batch_size)
  }
  history <- rlang::try_fetch(
    fit_distributed(
      network$model,
      training$x,
      training$y,
      sample_weight = training$weights,
      batch_size = batch_size,
      validation_data = unname(validation),
      view_metrics = FALSE,
      ...
    ),
    kerasfleet_error_divergence = function(error) fit_report()$history,
    # It says that the model keeps its training, but there will be no fit to hold that model.
    kerasfleet_message_interrupted = function(message) invokeRestart("muffleMessage")
  )
  found <- fit_report(history)$divergence
  is_finite <- is.finite(history$metrics$loss)
  if (!is.null(found) || !all(utils::tail(is_finite, 1))) {
    rows <- unique(stats::na.omit(data$training[found$data_rows]))
    cli::cli_abort(
      c(
        "The fit diverged in epoch {found$epoch %||% which.min(is_finite)}: its loss or its weights
         stopped being finite.",
        i = if (length(rows)) {
          "The first such value was in {cli::qty(length(rows))}row{?s} {rows}."
        },
        i = if (!is.null(found$layer)) "The layer {.val {found$layer}} gave the first such value.",
        i = "Lower {.arg learn_rate}, or choose another {.arg activation}."
      ),
      class = error_class("divergence"),
      call = call
    )
  }
  history
}

# The `x`, the `y` and any `weights` of some `rows`. A network that treats each row alone gets spare
# rows of no weight, to fill its last batch. One compiled step then serves any number of rows, and
# no epoch ends with a step on a few.
keras_arrays <- function(network, data, rows, batch_size) {
  weights <- data$weights[rows]
  if (network$takes_spare_rows && length(rows) > batch_size) {
    spare <- -length(rows) %% batch_size
    weights <- c(weights %||% rep(1, length(rows)), rep(0, spare)) * (1 + spare / length(rows))
    rows <- c(rows, rows[seq_len(spare)])
  }
  y <- data$y[rows, , drop = FALSE]
  y <- if (network$takes_labels) max.col(y, "first") - 1L else y
  Filter(Negate(is.null), list(x = data$x[rows, , drop = FALSE], y = y, weights = weights))
}

# tune gives a vector in a list, as a cell of its grid.
as_counts <- function(
  x,
  ...,
  single = FALSE,
  empty_ok = FALSE,
  arg = caller_arg(x),
  call = caller_env()
) {
  counts <- if (is.list(x)) unlist(x) else x
  has_length <- if (single) length(counts) == 1 else empty_ok || length(counts) > 0
  is_whole <- is.numeric(counts) && rlang::is_integerish(as.vector(counts), finite = TRUE)
  if (!has_length || !is_whole || any(counts < 1 | counts > .Machine$integer.max)) {
    what <- paste(if (single) "a whole number" else "whole numbers", "of at least 1")
    abort_must_be(x, what, arg = arg, call = call)
  }
  as.integer(counts)
}

as_rate <- function(x, ..., zero_ok = FALSE, arg = caller_arg(x), call = caller_env()) {
  if (!is_number(x) || x < 0 || x == Inf || (x == 0 && !zero_ok)) {
    what <- if (zero_ok) "a number of at least 0" else "a number above 0"
    abort_must_be(x, what, arg = arg, call = call)
  }
  as.double(x)
}

as_names <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  names <- if (is.list(x)) unlist(x) else x
  if (!(is.character(names) || is.factor(names)) || !length(names) || anyNA(names)) {
    abort_must_be(x, "one or more names", arg = arg, call = call)
  }
  as.character(names)
}
