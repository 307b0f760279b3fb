# Returns a function that shows a run's progress: a bar if `verbose` is 1, and a line for each
# epoch unless it is 0. It takes the core's "progress", "epoch", "pass" and "done" requests, and
# passes the "epoch" and "done" ones on to `record`.
new_display <- function(verbose, epochs = NULL, record = do_nothing) {
  bar <- new.env()
  function(request) {
    if (request$what == "progress") {
      title <- if (is.null(epochs)) request$phase else epoch_title(request, epochs)
      return(update_bar(bar, title, request))
    }
    clear_bar(bar)
    if (request$what == "epoch") {
      tell_map_of_epoch(request$epoch, epochs)
    }
    if (request$what != "done" && verbose > 0) {
      cat(summary_line(request, epochs), "\n", sep = "")
      utils::flush.console()
    }
    if (request$what %in% c("epoch", "done")) {
      record(request)
    }
  }
}

epoch_title <- function(request, epochs) {
  phase <- if (isTRUE(request$phase != "training")) paste0(" ", request$phase) else ""
  sprintf("Epoch %d/%d%s", request$epoch, epochs, phase)
}

summary_line <- function(request, epochs) {
  parts <- c(
    if (request$what == "epoch") epoch_title(request, epochs),
    cli::pluralize("{request$steps} step{?s}"),
    if (!is.null(request$seconds)) sprintf("%.1fs", request$seconds),
    if (!is.null(request$step_seconds)) paste0(signif(1000 * request$step_seconds, 3), " ms/step"),
    format_logs(request$logs)
  )
  paste(parts, collapse = " - ")
}

format_logs <- function(logs) {
  values <- vapply(logs, function(value) format(mean(unlist(value)), digits = 4), "")
  sprintf("%s: %s", names(logs), values)
}

# cli's own bar is so wide that it leaves no room for the metrics in RStudio's console.
short_bar <- function(done, total, width = 12) {
  filled <- min(width, round(width * done / total))
  paste0(
    cli::col_green(strrep(cli::symbol$square_small_filled, filled)),
    strrep(" ", width - filled)
  )
}

# `bar` is an environment that holds the current bar's `id` and `title`. cli also evaluates
# the format in it, and so finds short_bar().
update_bar <- function(bar, title, request) {
  if (!identical(title, bar$title)) {
    clear_bar(bar)
    counter <- if (is.null(request$steps)) {
      "{cli::pb_spin} {cli::pb_current}"
    } else {
      c(
        "{short_bar(cli::pb_current, cli::pb_total)}",
        "{cli::pb_current}/{cli::pb_total} ETA {cli::pb_eta}"
      )
    }
    bar$title <- title
    bar$id <- cli::cli_progress_bar(
      title,
      total = request$steps %||% NA,
      format = paste(c("{cli::pb_name}", counter, "{cli::pb_status}"), collapse = " "),
      current = FALSE,
      auto_terminate = FALSE,
      .auto_close = FALSE,
      .envir = bar
    )
  }
  cli::cli_progress_update(
    id = bar$id,
    set = request$step,
    force = cli::is_dynamic_tty(),
    status = paste(format_logs(request$logs), collapse = " - "),
    .envir = bar
  )
}

clear_bar <- function(bar) {
  if (!is.null(bar$id)) {
    cli::cli_progress_done(bar$id)
  }
  bar$id <- bar$title <- NULL
}
