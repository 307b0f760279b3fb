in_tfruns <- function() {
  isNamespaceLoaded("tfruns") && tfruns::is_run_active()
}

as_view_metrics <- function(view_metrics, verbose, epochs, call) {
  if (!identical(view_metrics, "auto")) {
    return(as_truth(view_metrics, call))
  }
  in_rstudio <- nzchar(Sys.getenv("RSTUDIO")) && !is.null(getOption("viewer"))
  in_rstudio && verbose > 0 && epochs > 1
}

# A function of each finished epoch and of the fit's end, which updates
# RStudio's live plot and the records of a tfruns run. An update writes out all
# epochs, so a long fit makes one for each hundredth of them, or each second.
metrics_recorder <- function(view, epochs) {
  if (!view && !in_tfruns()) {
    return(do_nothing)
  }
  state <- new.env(parent = emptyenv())
  state$metrics <- data.frame(row.names = seq_len(epochs))
  state$waiting <- list()
  state$due <- -Inf
  function(notice) {
    if (notice$what == "epoch") {
      state$waiting <- c(state$waiting, list(notice))
    }
    count <- length(state$waiting)
    due <- notice$what == "done" || count >= epochs / 100 || proc.time()[["elapsed"]] >= state$due
    if (count && due) {
      publish_metrics(state, view)
      state$due <- proc.time()[["elapsed"]] + 1
    }
  }
}

publish_metrics <- function(state, view) {
  for (notice in state$waiting) {
    for (name in names(notice$logs)) {
      state$metrics[notice$epoch, name] <- mean(unlist(notice$logs[[name]]))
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
