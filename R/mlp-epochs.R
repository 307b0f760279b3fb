# Keeps the weights with which shorter fits would have ended, for multi_predict().

most_kept_bytes <- 32 * 2^20

# Returns a `callback`, which must come last, and a function to call once the fit has ended. That
# returns the `source` of each trained epoch: the epoch whose weights a fit of that length ends
# with. It also returns the `weights` of those sources that were kept, except the fit's own.
epoch_keeper <- function(model, callbacks, epochs, wanted) {
  room <- most_kept_bytes %/% (8 * max(model$count_params(), 1))
  stride <- ceiling(epochs / (room + 1))
  wanted <- c(wanted %||% seq(stride, epochs, by = stride), epochs)
  is_stopping <- function(its) any(endsWith(class(its), ".EarlyStopping"))
  restoring <- Filter(function(its) is_stopping(its) && its$restore_best_weights, callbacks)
  source <- integer()
  weights <- list()

  on_epoch_end <- function(epoch, logs) {
    epoch <- length(source) + 1L
    best <- Filter(has_best_weights, restoring)
    best <- if (length(best)) best[[length(best)]]
    source[[epoch]] <<- if (is.null(best)) epoch else best$best_epoch + 1L
    name <- as.character(source[[epoch]])
    if (epoch %in% wanted && is.null(weights[[name]]) && length(wanted) > 1) {
      weights[[name]] <<- if (is.null(best)) model$get_weights() else best$best_weights
    }
  }
  finish <- function() {
    last <- as.character(utils::tail(source, 1))
    # Whatever has changed the weights as the fit ended would have changed a shorter fit's too.
    is_as_foreseen <- is.null(weights[[last]]) || identical(weights[[last]], model$get_weights())
    if (is_as_foreseen) list(source = source, weights = weights[names(weights) != last])
  }
  list(callback = keras3::callback_lambda(on_epoch_end = on_epoch_end), finish = finish)
}

# Whether the first epochs of a fit may depend on how many will follow.
goes_by_epochs <- function(design, callbacks) {
  functions <- unlist(lapply(callbacks, core()$r_functions_of))
  !is.null(design$arguments[["epochs"]]) ||
    "params" %in% unlist(lapply(functions, \(fn) all.names(body(fn))))
}

# This leaves the weights in Python, where to convert them would copy them.
has_best_weights <- function(callback) {
  reticulate::py_bool(reticulate::py_get_attr(callback, "best_weights"))
}

# The weights of a fit of so many `epochs`. NULL stands for the fit's own.
weights_after <- function(fit, epochs, call) {
  if (epochs == fit$epochs) {
    return(NULL)
  }
  if (!is.null(weights <- fit$refits[[as.character(epochs)]])) {
    return(weights)
  }
  if (epochs > fit$epochs) {
    abort_argument(
      "{.arg epochs} can be at most the fit's own {fit$epochs}, not {epochs}.",
      call = call
    )
  }
  source <- fit$shorter$source
  if (is.null(source)) {
    abort_argument(
      c(
        "This fit cannot stand in for one with fewer {.arg epochs}.",
        i = "Either {.arg model} or a callback goes by {.arg epochs}, or a callback or the optimizer
             changed the weights as the fit ended.",
        i = "Name the epochs that you need in {.code set_engine(keep_epochs =)}."
      ),
      call = call
    )
  }
  is_own <- source == source[[length(source)]]
  if (is_own[[min(epochs, length(source))]]) {
    return(NULL)
  }
  is_kept <- is_own | source %in% names(fit$shorter$weights)
  if (!is_kept[[epochs]]) {
    abort_argument(
      c(
        "The fit has not kept its weights for {.code epochs = {epochs}}, but for {which(is_kept)}.",
        i = "Name the epochs that you need in {.code set_engine(keep_epochs =)}."
      ),
      call = call
    )
  }
  fit$shorter$weights[[as.character(source[[epochs]])]]
}
