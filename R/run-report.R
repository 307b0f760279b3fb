#' Report on a distributed run
#'
#' Says how a run ended, what it did, what went wrong on the way, and where the
#' time went. `plot()` shows the last of these.
#'
#' @param history A history from [fit_distributed()]. `NULL` is the latest run
#'   of this session, however it ended.
#' @returns A list of class `kerasfleet_report`:
#'
#' * `status`: `"completed"`, `"stopped"` (by a callback, or the end of the
#'   data), `"interrupted"`, `"preempted"` or `"failed"`.
#' * `steps`: the batches from this call that are in the model's weights.
#' * `batches_drawn`: the training batches taken from the source. It exceeds
#'   `steps` only after an early ending. `validation_batches_drawn` counts the
#'   others.
#' * `restarts`: how often the trainer was replaced.
#' * `incidents`: a data frame of each failure's `step`, `kind`, `evidence` and
#'   `remedy`. A batch that `on_nan = "skip"` has left out is of the kind
#'   `"divergence"`, with the remedy `"skip"`.
#' * `timing`: the seconds that went to `startup` (tracing and restarts too),
#'   waiting for `input`, `computing`, `snapshots` (checkpoints too) and
#'   `callbacks`; and with a launcher, waiting for the `link`.
#' * `devices`: the devices in use at the end.
#' * `members`: after [fit_together()], the members that were finished.
#' * `divergence`: `NULL`, unless the fit has diverged. It is then a list: the
#'   `epoch`; the `step`, counted from 1 over the whole fit; that step's `batch`, as
#'   the model got it; the `rows` of that batch where a value was first not finite;
#'   for arrays and data frames, the numbers that those rows have there, as
#'   `data_rows`; and the name of the first `layer` whose output was not finite. The
#'   last three are `NULL` where they cannot be told, and in a cluster so is the batch.
#' * `history`: the epochs that were finished.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' model <- keras_model_sequential(3) |> layer_dense(1)
#' model |> compile(optimizer = "sgd", loss = "mse")
#' model |> fit_distributed(matrix(rnorm(192), 64), rnorm(64))
#'
#' fit_report()
#' plot(fit_report())
#' @export
fit_report <- function(history = NULL) {
  if (is.null(history)) {
    return(the$report %||% abort_argument("There has been no fit in this session."))
  }
  report <- attr(history, "report")
  if (!inherits(report, "kerasfleet_report")) {
    abort_must_be(history, "a history from fit_distributed()")
  }
  report$history <- history
  report
}

new_report <- function(outcome) {
  column <- function(name, type) vapply(outcome$incidents, `[[`, type, name)
  incidents <- data.frame(
    step = column("step", 0L),
    kind = column("kind", ""),
    evidence = column("evidence", ""),
    remedy = column("remedy", "")
  )
  incidents <- incidents[order(incidents$step), ]
  rownames(incidents) <- NULL
  divergence <- outcome$divergence
  if (!is.null(divergence$rows)) {
    divergence$rows <- unlist(divergence$rows)
    divergence["data_rows"] <- list(unlist(divergence$data_rows))
  }
  drawn <- c(outcome$drawn, 0L, 0L)
  report <- structure(
    list(
      status = outcome$status,
      steps = outcome$steps %||% 0L,
      batches_drawn = drawn[[1]],
      validation_batches_drawn = drawn[[2]],
      restarts = sum(!incidents$remedy %in% c("none", "skip")),
      incidents = incidents,
      timing = unlist(outcome$timing) %||% c(startup = 0),
      devices = as.character(outcome$devices),
      divergence = divergence
    ),
    class = "kerasfleet_report"
  )
  history <- new_history(outcome$params %||% list(), outcome$epochs, outcome$logs)
  report$history <- structure(history, report = report)
  report
}

#' @export
print.kerasfleet_report <- function(x, ...) {
  timing <- sprintf("%s %.1fs", names(x$timing), x$timing)
  incidents <- x$incidents
  writeLines(c(
    paste("<kerasfleet_report>", x$status),
    sprintf("Steps:    %d, of %d batches drawn", x$steps, x$batches_drawn),
    paste("Devices: ", toString(x$devices)),
    paste("Time:    ", toString(timing)),
    paste("Restarts:", x$restarts),
    sprintf("  step %d: %s; remedy: %s", incidents$step, incidents$kind, incidents$remedy)
  ))
  invisible(x)
}

#' @export
plot.kerasfleet_report <- function(x, y, ...) {
  before <- graphics::par(mar = c(4.5, 7, 3, 1.5))
  on.exit(graphics::par(before))
  graphics::barplot(
    rev(x$timing),
    horiz = TRUE,
    las = 1,
    xlab = "Seconds",
    main = "Where the time went",
    ...
  )
  invisible(x)
}
