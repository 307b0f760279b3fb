in_tfruns <- function() {
  isNamespaceLoaded("tfruns") && tfruns::is_run_active()
}

as_view_metrics <- function(x, verbose, epochs, ..., arg = caller_arg(x), call = caller_env()) {
  if (!identical(x, "auto")) {
    return(as_truth(x, arg = arg, call = call))
  }
  in_rstudio <- nzchar(Sys.getenv("RSTUDIO")) && !is.null(getOption("viewer"))
  in_rstudio && verbose > 0 && epochs > 1
}

# Returns the `record` function for new_display(), which updates RStudio's live plot and the
# records of a tfruns run. Each update writes out all epochs, which is slow for a long fit. So
# finished epochs are collected until they make 1% of the fit, a second has passed, or it ends.
metrics_recorder <- function(view, epochs) {
  if (!view && !in_tfruns()) {
    return(do_nothing)
  }
  state <- new.env(parent = emptyenv())
  state$metrics <- data.frame(row.names = seq_len(epochs))
  state$waiting <- list()
  state$due <- -Inf
  function(request) {
    if (request$what == "epoch") {
      state$waiting <- c(state$waiting, list(request))
    }
    count <- length(state$waiting)
    due <- request$what == "done" || count >= epochs / 100 || elapsed() >= state$due
    if (count && due) {
      publish_metrics(state, view)
      state$due <- elapsed() + 1
    }
  }
}

publish_metrics <- function(state, view) {
  for (request in state$waiting) {
    for (name in names(request$logs)) {
      state$metrics[request$epoch, name] <- mean(unlist(request$logs[[name]]))
    }
  }
  state$waiting <- list()
  if (in_tfruns()) {
    tfruns::write_run_metadata("metrics", state$metrics)
  }
  if (view && is.null(state$problem)) {
    state$problem <- tryCatch(update_view(state), error = conditionMessage)
    if (!is.null(state$problem)) {
      text <- paste("The fit goes on without its live plot:", state$problem)
      signal_notice(list(what = "warning", kind = "view", text = text))
    }
  }
}

update_view <- function(state) {
  if (is.null(state$viewer)) {
    state$viewer <- tfruns::view_run_metrics(state$metrics)
  } else {
    tfruns::update_run_metrics(state$viewer, state$metrics)
  }
  NULL
}

# Under tfruns, fit() adds TensorBoard logs to the run.
with_run_logs <- function(callbacks, object) {
  is_tensorboard <- function(callback) any(grepl("\\.TensorBoard$", class(callback)))
  if (!in_tfruns() || any(vapply(callbacks, is_tensorboard, TRUE))) {
    return(callbacks)
  }
  logger <- core()$tensorboard(object, file.path(tfruns::run_dir(), "logs"))
  if (is.null(logger)) {
    text <- paste(
      "This run gets no TensorBoard logs, since Python cannot import tensorboard.",
      'For those, call `reticulate::py_require("tensorboard")` first, or install it.'
    )
    signal_notice(list(what = "message", kind = "tensorboard", text = text))
    return(callbacks)
  }
  c(callbacks, list(logger))
}

record_run <- function(object, arguments) {
  if (in_tfruns()) {
    properties <- c(
      list(epochs = arguments$epochs, batch_size = arguments$data$batch_size),
      core()$properties(object)
    )
    tfruns::write_run_metadata("properties", Filter(length, properties))
  }
}
