#' Use the members of fit_together()
#'
#' The result of [fit_together()] is a data frame. Any of its rows keep their members, whether you
#' take them with `[` or with dplyr, and so does [saveRDS()]. Later releases will read such a file.
#'
#' * `predict(fits, x)` is the mean of the predictions of the rows' members. It runs in the session.
#' * `predict(fits)` gives each training row's mean prediction by the members that held it out, or
#'   `NA` if none did. Both leave out members that have diverged, with a warning.
#' * `summary()` has a row for each setting, with the mean of `epoch` and of each scalar log, and
#' the
#'   standard error of each log. That is over the folds, each with the mean of its runs, or else
#'   over the runs. A setting with a member that has diverged gets `NA`.
#' * `plot()` draws each member's learning curve, with a colour for each setting.
#' * `extract_keras_model(fits[3, ])` gives one member as a Keras model. Its optimizer is new.
#'
#' The result holds none of the training predictors. A model that has only Keras's own parts is kept
#' as its settings. For any other, the result holds `build` and the variables that it names, with
#' the rows of the data taken out, and calls it again. So where such a `build` needs a statistic of
#' the data, compute that before. A model that would then compute something else is refused.
#'
#' @param object,x Some rows of the result of [fit_together()].
#' @param new_data The predictors, as [predict_distributed()] takes arrays and data frames.
#' @param y The name of the log to draw. The default is `val_loss`, or else `loss`.
#' @param ... For `plot()`, further arguments of [graphics::plot()]. Otherwise it must be empty.
#' @returns `predict()` returns an array, or a list of them for a model with several outputs.
#'   `summary()` returns a data frame, and `plot()` its argument.
#' @export
predict.kerasfleet_fits <- function(object, new_data = NULL, ...) {
  dots <- rlang::enexprs(...)
  if (identical(names(dots), "x") || identical(names(dots), "newdata")) {
    return(predict.kerasfleet_fits(object, ...elt(1)))
  }
  check_no_dots(dots)
  members <- members_of(object)
  has_diverged <- vapply(members, `[[`, "", "status") == "diverged"
  if (all(has_diverged)) {
    cli::cli_abort("Every one of these members has diverged.", class = error_class("divergence"))
  }
  warn_of_diverged(object, "The mean leaves out {count} member{?s} that diverged: {named}.")
  members <- members[!has_diverged]
  if (is.null(new_data)) held_out_predictions(members) else mean_predictions(members, new_data)
}

mean_predictions <- function(members, x, call = caller_env()) {
  if (data_kind(x, arg = "new_data", call = call) != "arrays") {
    abort_must_be(x, "an array or a data frame, or a list of them", arg = "new_data", call = call)
  }
  x <- list(as_core(x))
  # Keras numbers the layers anew for each model, so only the same source shows the same model.
  sources <- vapply(members, \(member) rlang::obj_address(member$source), "")
  sums <- lapply(split(members, match(sources, sources)), function(alike) {
    model <- member_model(alike[[1]], call)
    found <- suspendInterrupts(core()$predict_members(model, lapply(alike, `[[`, "weights"), x))
    if (!is.null(found$error)) {
      rlang::cnd_signal(core_error(found$error, call))
    }
    found
  })
  lapply(sums[[1]]$notices, signal_notice)
  over_outputs(lapply(sums, `[[`, "value"), \(arrays) Reduce(`+`, arrays) / length(members))
}

held_out_predictions <- function(members, call = caller_env()) {
  held_out <- lapply(members, `[[`, "held_out")
  rows <- members[[1]]$source$rows
  data <- unique(vapply(members, \(member) member$source$shared$data, ""))
  if (!all(lengths(held_out)) || length(data) > 1) {
    abort_argument(
      "{.arg new_data} must be given, unless all members have held out rows of the same data.",
      call = call
    )
  }
  over_outputs(lapply(members, `[[`, "predictions"), function(arrays) {
    sums <- matrix(0, rows, length(arrays[[1]]) / length(held_out[[1]]))
    for (i in seq_along(arrays)) {
      sums[held_out[[i]], ] <- sums[held_out[[i]], ] + as.vector(arrays[[i]])
    }
    counts <- tabulate(unlist(lapply(held_out, unique)), rows)
    array(sums / replace(counts, counts == 0, NA), c(rows, dim(arrays[[1]])[-1]))
  })
}

# Calls `fn` with the arrays that all the `predictions` have for each output.
over_outputs <- function(predictions, fn) {
  if (!is.list(predictions[[1]])) {
    return(fn(predictions))
  }
  places <- stats::setNames(seq_along(predictions[[1]]), names(predictions[[1]]))
  lapply(places, \(place) over_outputs(lapply(predictions, `[[`, place), fn))
}

# `text` may use the `count` of those members, and has them `named`.
warn_of_diverged <- function(fits, text) {
  rows <- which(vapply(fits$.member, `[[`, "", "status") == "diverged")
  if (length(rows)) {
    labels <- setting_labels(fits, also = c("fold", "run"))[rows]
    cli::cli_warn(
      c(text, i = "A lower learning rate, or scaled data, often helps."),
      class = c("kerasfleet_warning_divergence", "kerasfleet_warning"),
      rows = rows,
      .envir = rlang::env(count = length(rows), named = sprintf("row %d (%s)", rows, labels))
    )
  }
}

# The grid's columns, and any that the user has added with one value for each setting.
settings_of <- function(fits) {
  members <- unclass(fits$.member)
  setting <- setting_numbers(members)
  grid <- unique(unlist(lapply(members, \(member) names(member$source$setting))))
  ours <- setdiff(make.unique(c(grid, own_columns, log_names(members))), grid)
  fits <- as.data.frame(fits)[setdiff(names(fits), ours)]
  Filter(\(column) identical(column[match(setting, setting)], column[seq_along(setting)]), fits)
}

# For each member, the number of its setting. Those of two calls differ, even if their grids do not.
setting_numbers <- function(members) {
  key <- \(source) paste(rlang::obj_address(source$shared), rlang::hash(as.list(source$setting)))
  keys <- vapply(members, \(member) key(member$source), "")
  match(keys, unique(keys))
}

setting_labels <- function(fits, also = NULL) {
  columns <- c(settings_of(fits), as.list(fits)[intersect(also, names(fits))])
  short <- \(value) if (is.atomic(value)) toString(format(value)) else class(value)[[1]]
  parts <- Map(
    \(name, its) paste(name, "=", vapply(as.list(its), short, "")),
    names(columns),
    columns
  )
  if (length(parts)) do.call(paste, c(unname(parts), sep = ", ")) else rep("", nrow(fits))
}

#' @rdname predict.kerasfleet_fits
#' @export
summary.kerasfleet_fits <- function(object, ...) {
  check_no_dots(rlang::enexprs(...))
  members <- members_of(object)
  setting <- setting_numbers(members)
  has_diverged <- vapply(members, `[[`, "", "status") == "diverged"
  # Members of one fold are not independent. Without folds, each run stands for itself.
  unit <- vapply(
    members,
    \(its) rlang::hash(if (length(its$held_out)) its$held_out else its$source$seed),
    ""
  )
  over_units <- function(values, fn) {
    values[has_diverged] <- NA
    each <- lapply(split(seq_along(values), setting), \(rows) {
      tapply(values[rows], unit[rows], mean)
    })
    vapply(each, fn, 0, USE.NAMES = FALSE)
  }
  found <- settings_of(object)[!duplicated(setting), , drop = FALSE]
  found$members <- tabulate(setting)
  found$diverged <- tabulate(setting[has_diverged], max(setting))
  found$epoch <- over_units(vapply(members, `[[`, 0, "epoch"), mean)
  logs <- Filter(is.double, lapply(rlang::set_names(log_names(members)), log_column, members))
  for (name in names(logs)) {
    column <- make.unique(c(names(found), name))[[ncol(found) + 1]]
    found[[column]] <- over_units(logs[[name]], mean)
    found[[paste0(column, "_se")]] <- over_units(logs[[name]], \(x) stats::sd(x) / sqrt(length(x)))
  }
  rownames(found) <- NULL
  found
}

#' @rdname predict.kerasfleet_fits
#' @export
plot.kerasfleet_fits <- function(x, y = NULL, ...) {
  members <- members_of(x)
  logs <- log_names(members)
  name <- as_choice(y %||% c(intersect(c("val_loss", "loss"), logs), logs)[1], logs, arg = "y")
  curves <- lapply(members, \(its) rowMeans(as.matrix(its$history[[name]] %||% NA)))
  setting <- setting_numbers(members)
  colours <- grDevices::hcl.colors(max(setting), "Dark 3")
  values <- Filter(is.finite, unlist(curves))
  frame <- list(x = c(1, max(lengths(curves))), y = range(values), type = "n", xlab = "Epoch")
  frame <- c(frame, list(ylab = name, log = if (all(values > 0)) "y" else ""))
  do.call(graphics::plot, utils::modifyList(frame, list(...)))
  for (i in seq_along(curves)) {
    graphics::lines(curves[[i]], col = grDevices::adjustcolor(colours[[setting[[i]]]], 0.6))
    epoch <- members[[i]]$epoch
    graphics::points(epoch, curves[[i]][max(epoch, 1)], col = colours[[setting[[i]]]], pch = 20)
  }
  if (max(setting) %in% 2:16) {
    labels <- setting_labels(x)[!duplicated(setting)]
    graphics::legend("topright", labels, col = colours, lty = 1, bty = "n", cex = 0.75)
  }
  invisible(x)
}
