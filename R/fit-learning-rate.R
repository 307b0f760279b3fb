#' Find a learning rate
#'
#' Trains for some steps while it raises the learning rate from `from` to `to`,
#' by the same factor at each step, and stops early once the loss takes off. The
#' model, its optimizer and its seeds are then left exactly as they were, however
#' the call ends.
#'
#' The steps are taken by a fresh optimizer with the settings of the model's own,
#' but without its state or its schedule. The data is passed over as often as the
#' steps need. A generator goes on from where the last step left it.
#'
#' The suggestion is a tenth of the rate at which the smoothed loss was lowest. It
#' is `NA` if the loss never fell. Look at the `plot()` too: a good rate lies where
#' the loss falls steeply.
#'
#' @inheritParams fit_distributed
#' @param y The targets, if `x` is arrays.
#' @param ... These arguments of [fit_distributed()], by name: `batch_size`,
#'   `shuffle`, `class_weight`, `sample_weight`, `verbose`, `devices` and
#'   `control`.
#' @param from,to The first and the last rate.
#' @param steps The most steps to take, at least 20.
#' @returns A data frame of class `kerasfleet_learning_rates`, with a row for each
#'   step: its `rate`, its `loss`, and that loss `smoothed` over about ten steps. The
#'   attribute `suggestion` has the suggested rate.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' model <- keras_model_sequential(4) |>
#'   layer_dense(16, activation = "relu") |>
#'   layer_dense(3, activation = "softmax")
#' model |> compile(optimizer = "adam", loss = "sparse_categorical_crossentropy")
#'
#' rates <- model |> find_learning_rate(scale(iris[1:4]), iris$Species)
#' rates
#' plot(rates)
#' model$optimizer$learning_rate <- attr(rates, "suggestion")
#' @export
find_learning_rate <- function(object, x, y = NULL, ..., from = 1e-6, to = 1, steps = 200) {
  steps <- as_count(steps, min = 20, null_ok = FALSE)
  if (!is_number(from) || !is_number(to) || !(0 < from && from < to && to < Inf)) {
    abort_argument("{.arg from} and {.arg to} must be numbers, with {.code 0 < from < to}.")
  }
  rates <- exp(seq(log(from), log(to), length.out = steps))
  losses <- sweep_rates(object, if (!missing(x)) x, y, rates, rlang::current_env(), ...)
  found <- data.frame(
    rate = rates[seq_along(losses$loss)],
    loss = as.vector(losses$loss),
    smoothed = as.vector(losses$smoothed)
  )
  structure(
    found,
    suggestion = suggest_rate(found),
    class = c("kerasfleet_learning_rates", "data.frame")
  )
}

sweep_rates <- function(
  object,
  x,
  y,
  rates,
  call,
  ...,
  batch_size = NULL,
  shuffle = TRUE,
  class_weight = NULL,
  sample_weight = NULL,
  verbose = getOption("keras.verbose", default = "auto"),
  devices = NULL,
  control = fleet_control()
) {
  arguments <- common_arguments(rlang::enexprs(...), object, NULL, verbose, devices, control, call)
  arguments$control$on_nan <- "continue"
  arguments$rates <- as.list(rates)
  batch_size <- as_batch_size(batch_size, call = call)
  data <- describe_data("training", x, y, sample_weight, batch_size, NULL, call = call)
  if (data$core$kind == "dataset") {
    data$core$steps <- length(rates) # It may never end.
  }
  arguments$data <- c(
    data$core,
    list(shuffle = as_truth(shuffle, call = call), class_weight = as_class_weight(class_weight))
  )
  display <- new_display(arguments$verbose)
  keeping_random_stream(
    drive("sweep", object, arguments, list(training = data$source), display, call = call)$value
  )
}

# The smoothed loss of the first steps is little more than one batch's, so it does not count.
suggest_rate <- function(found) {
  found <- found[-(1:10), ]
  lowest <- which.min(replace(found$smoothed, !is.finite(found$smoothed), NA))
  if (isTRUE(lowest > 1)) signif(found$rate[[lowest]] / 10, 2) else NA_real_
}

#' @export
print.kerasfleet_learning_rates <- function(x, ...) {
  suggestion <- attr(x, "suggestion")
  if (is.null(suggestion) || is.null(x$rate) || !nrow(x)) {
    return(NextMethod())
  }
  cat(sprintf("The loss at %d rates, from %.2g to %.2g.\n", nrow(x), min(x$rate), max(x$rate)))
  if (is.na(suggestion)) {
    cat("It never fell, so no rate is suggested. Try a lower `from`, or check the data.\n")
  } else {
    cat("Suggested rate: ", format(suggestion), "\n", sep = "")
  }
  invisible(x)
}

#' @export
plot.kerasfleet_learning_rates <- function(x, y, ...) {
  shown <- x$smoothed[is.finite(x$smoothed)]
  # The loss that has taken off would flatten all the rest.
  early <- shown[seq_len(max(which.min(shown), min(length(shown), 10)))]
  limits <- if (length(shown)) range(early) + c(-0.1, 0.5) * diff(range(early)) else 0:1
  defaults <- list(log = "x", ylim = limits, xlab = "Learning rate", ylab = "Loss", col = "grey70")
  do.call(
    graphics::plot,
    c(list(quote(x$rate), quote(x$loss)), utils::modifyList(defaults, list(...)))
  )
  graphics::lines(x$rate, x$smoothed, lwd = 2)
  graphics::abline(v = attr(x, "suggestion"), lty = 2)
  invisible(x)
}
