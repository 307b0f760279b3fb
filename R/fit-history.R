# A keras_training_history that also knows the epoch of each value, so that it
# can be shown when it is cut short, empty, or validated only now and then.
new_history <- function(params, epochs, logs) {
  names <- unique(unlist(lapply(logs, names)))
  logged <- lapply(rlang::set_names(as.character(names)), function(name) {
    vapply(logs, function(log) !is.null(log[[name]]), TRUE)
  })
  metrics <- Map(
    function(name, has) {
      values <- lapply(logs[has], `[[`, name)
      if (all(lengths(values) == 1)) unlist(values) else values
    },
    names(logged),
    logged
  )
  structure(
    list(params = params, metrics = metrics),
    epochs = lapply(logged, function(has) as.integer(epochs)[has]),
    class = c("kerasfleet_history", "keras_training_history")
  )
}

#' @export
as.data.frame.kerasfleet_history <- function(x, ...) {
  epochs <- seq_len(max(0L, x$params$epochs, unlist(attr(x, "epochs"))))
  names <- as.character(names(x$metrics))
  values <- lapply(names, function(name) {
    means <- vapply(x$metrics[[name]], function(value) mean(unlist(value)), 0)
    means[match(epochs, attr(x, "epochs")[[name]] %||% seq_along(means))]
  })
  metric <- sub("^val_", "", names)
  data <- ifelse(metric == names, "training", "validation")
  data.frame(
    epoch = rep(epochs, length(names)),
    value = as.double(unlist(values)),
    metric = factor(rep(metric, each = length(epochs)), unique(metric)),
    data = factor(rep(data, each = length(epochs)), c("training", "validation"))
  )
}

#' @export
print.kerasfleet_history <- function(x, ...) {
  if (length(x$metrics)) {
    last <- lapply(x$metrics, function(values) values[[length(values)]])
    cat("Final epoch (plot to see history):", format_logs(last), sep = "\n")
  } else {
    cat("No epoch was finished.\n")
  }
  invisible(x)
}

#' @export
plot.kerasfleet_history <- function(x, y, ...) {
  if (length(x$metrics)) {
    return(NextMethod())
  }
  graphics::plot.new()
  graphics::title("No epoch was finished")
  invisible(NULL)
}
