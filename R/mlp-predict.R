# The methods of a fit of kerasfleet_mlp().

values_at_once <- 2^18 # of the inputs; so a large table needs little memory on the device

#' @export
predict.kerasfleet_mlp <- function(object, new_data, type = NULL, ...) {
  check_no_dots(rlang::enexprs(...))
  fit <- as_mlp_fit(object)
  type <- as_prediction_type(type, fit)
  x <- mlp_inputs(fit, new_data)
  as_predictions(mlp_outputs(fit, x, fit$epochs, rlang::current_env()), fit, type)
}

as_prediction_type <- function(type, fit, raw_ok = TRUE, call = caller_env()) {
  types <- c(if (is.null(fit$levels)) "numeric" else c("class", "prob"), if (raw_ok) "raw")
  as_choice(type %||% types[[1]], types, arg = "type", call = call)
}

# A matrix of the outcomes or the probabilities, as a fit of so many `epochs` gives them.
mlp_outputs <- function(fit, x, epochs, call) {
  weights <- weights_after(fit, epochs, call)
  outputs <- matrix(NA_real_, nrow(x), length(fit$outcomes$name))
  rows <- which(rowSums(!is.finite(x)) == 0)
  if (length(rows)) {
    model <- network_of(fit, call)
    if (!is.null(weights)) {
      own <- model$get_weights()
      on.exit(suspendInterrupts(model$set_weights(own)))
      model$set_weights(weights)
    }
    size <- min(max(values_at_once %/% ncol(x), 32), 8192)
    # A bag has so many operations that JAX compiles it faster whole than one by one.
    compile <- inherits(fit, "kerasfleet_bag")
    for (part in split(rows, (seq_along(rows) - 1L) %/% as.integer(size))) {
      outputs[part, ] <- run_model(model, x[part, , drop = FALSE], compile)
    }
  }
  if (!is.null(fit$levels)) {
    outputs[] <- switch(
      fit$link,
      softmax = softmax(outputs),
      sigmoid = pmax(stats::plogis(outputs), .Machine$double.xmin),
      identity = pmax(outputs, .Machine$double.xmin)
    )
    outputs <- outputs / rowSums(outputs)
  }
  unscaled(outputs, fit$outcomes)
}

as_predictions <- function(outputs, fit, type) {
  if (type == "raw") {
    outputs
  } else if (type == "class") {
    classes <- levels(fit$levels)
    factor(classes[max.col(outputs, "first")], classes, ordered = is.ordered(fit$levels))
  } else if (ncol(outputs) == 1) {
    as.vector(outputs)
  } else {
    as.data.frame(outputs)
  }
}

#' @export
print.kerasfleet_mlp <- function(x, ...) {
  x <- as_mlp_fit(x)
  task <- paste(" {length(x$outcomes$name)}", if (is.null(x$levels)) "outcome{?s}" else "classes")
  trained <- length(x$history$metrics$loss)
  best <- utils::tail(x$shorter$source, 1) %||% trained
  losses <- lapply(
    x$history$metrics[intersect(c("loss", "val_loss"), names(x$history$metrics))],
    `[[`,
    best
  )
  shown <- Filter(is.atomic, x$settings)
  writeLines(c(
    cli::format_inline(
      "<kerasfleet_mlp> {length(x$predictors$name)} predictor{?s},",
      task,
      ", {x$parameters} weights"
    ),
    if (length(shown)) {
      strwrap(paste0(names(shown), ": ", lapply(shown, toString), collapse = "; "))
    },
    sprintf("Rows: %d for training, %d for validation", x$rows[[1]], x$rows[[2]]),
    sprintf("Epochs: %d of %d, with the weights of epoch %d", trained, x$epochs, best),
    format_logs(losses)
  ))
  invisible(x)
}

#' @export
plot.kerasfleet_mlp <- function(x, y, ...) {
  loadNamespace("keras3") # It has the method that draws a history.
  plot(as_mlp_fit(x)$history, ...)
}

#' @exportS3Method ggplot2::autoplot
autoplot.kerasfleet_mlp <- function(object, ...) {
  plot(object, method = "ggplot2", ...)
}
