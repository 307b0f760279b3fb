# Shows a run's progress: a bar if `verbose` is 1, and a line for each epoch
# unless it is 0. Returns a function of the core's notices. `record` gets
# the notice of each finished epoch, and that of the run's end.
new_display <- function(verbose, epochs = NULL, record = do_nothing) {
  bar <- new.env()
  function(notice) {
    if (notice$what == "progress") {
      title <- if (is.null(epochs)) notice$phase else epoch_title(notice, epochs)
      return(update_bar(bar, title, notice))
    }
    clear_bar(bar)
    if (notice$what != "done" && verbose > 0) {
      cat(summary_line(notice, epochs), "\n", sep = "")
      utils::flush.console()
    }
    if (notice$what %in% c("epoch", "done")) {
      record(notice)
    }
  }
}

epoch_title <- function(notice, epochs) {
  phase <- if (identical(notice$phase, "validation")) " validation" else ""
  sprintf("Epoch %d/%d%s", notice$epoch, epochs, phase)
}

summary_line <- function(notice, epochs) {
  parts <- c(
    if (notice$what == "epoch") epoch_title(notice, epochs),
    cli::pluralize("{notice$steps} step{?s}"),
    if (!is.null(notice$seconds)) sprintf("%.1fs", notice$seconds),
    format_logs(notice$logs)
  )
  paste(parts, collapse = " - ")
}

format_logs <- function(logs) {
  values <- vapply(logs, function(value) format(mean(unlist(value)), digits = 4), "")
  sprintf("%s: %s", names(logs), values)
}

# cli's own is so wide that it leaves no room for the metrics in RStudio's console.
short_bar <- function(done, total, width = 12) {
  filled <- min(width, round(width * done / total))
  paste0(
    cli::col_green(strrep(cli::symbol$square_small_filled, filled)),
    strrep(" ", width - filled)
  )
}

# `bar` is an environment. cli looks up the format's functions from it.
update_bar <- function(bar, title, notice) {
  if (!identical(title, bar$title)) {
    clear_bar(bar)
    counter <- if (is.null(notice$steps)) {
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
      total = notice$steps %||% NA,
      format = paste(c("{cli::pb_name}", counter, "{cli::pb_status}"), collapse = " "),
      current = FALSE,
      auto_terminate = FALSE,
      .auto_close = FALSE,
      .envir = bar
    )
  }
  cli::cli_progress_update(
    id = bar$id,
    set = notice$step,
    force = cli::is_dynamic_tty(),
    status = paste(format_logs(notice$logs), collapse = " - "),
    .envir = bar
  )
}

clear_bar <- function(bar) {
  if (!is.null(bar$id)) {
    cli::cli_progress_done(bar$id)
  }
  bar$id <- bar$title <- NULL
}
