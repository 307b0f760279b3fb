# Shows a fleet_map()'s progress, and passes on or logs what its items print.

new_map_display <- function(count, logs, call) {
  if (!is.null(logs)) {
    dir.create(logs, showWarnings = FALSE, recursive = TRUE)
    if (!has_room(logs)) {
      abort_argument(
        "{.arg .logs} is {.file {logs}}, where no file can be made.",
        call = call
      )
    }
  }
  rlang::new_environment(list(
    count = count,
    is_dynamic = cli::is_dynamic_tty(),
    logs = if (!is.null(logs)) normalizePath(logs),
    printed = list(), # by item: the pieces of output that are still to be passed on
    epochs = character(), # by item, for those that are running
    shown_at = elapsed()
  ))
}

show_news <- function(display, news) {
  key <- as.character(news$item)
  if (length(news$epoch)) {
    display$epochs[[key]] <- news$epoch
  }
  if (!sum(lengths(news$output))) {
    return()
  }
  if (is.null(display$logs)) {
    display$printed[[key]] <- c(display$printed[[key]], list(news$output))
  } else {
    add_to_log(file.path(display$logs, sprintf("item-%d.log", news$item)), unlist(news$output))
  }
}

add_to_log <- function(path, bytes) {
  write <- function() {
    file <- file(path, "ab")
    on.exit(close(file))
    writeBin(unname(bytes), file)
  }
  lose <- function(condition) {
    text <- sprintf("Could not write to %s: %s.", path, conditionMessage(condition))
    signal_notice(list(what = "warning", kind = "logs", text = text, once = TRUE))
  }
  tryCatch(write(), error = lose, warning = lose)
}

finish_item <- function(display, item) {
  key <- as.character(item)
  display$epochs <- display$epochs[names(display$epochs) != key]
  printed <- display$printed[[key]]
  if (!is.null(printed)) {
    display$printed[[key]] <- NULL
    if (display$is_dynamic) {
      clear_bar(display)
    }
    cat(rawToChar(unlist(lapply(printed, `[[`, "stdout"))))
    cat(rawToChar(unlist(lapply(printed, `[[`, "stderr"))), file = stderr())
  }
}

# In a log each update is a new line. So there, one follows a finished item at most every second,
# and a new epoch at most every half minute.
show_progress <- function(display, done) {
  waited <- elapsed() - display$shown_at
  if (waited < if (display$is_dynamic) 0.1 else 1) {
    return()
  }
  status <- toString(sprintf("item %s: %s", names(display$epochs), display$epochs))
  is_news <- done != (display$done %||% 0) || (waited > 30 && status != (display$status %||% ""))
  if (!display$is_dynamic && !is_news) {
    return()
  }
  display$id <- display$id %||%
    cli::cli_progress_bar(
      "Items",
      total = display$count,
      format = "{cli::pb_name} {cli::pb_current}/{cli::pb_total} {cli::pb_status}",
      current = FALSE,
      auto_terminate = FALSE,
      .auto_close = FALSE,
      .envir = baseenv()
    )
  cli::cli_progress_update(id = display$id, set = done, status = status, force = TRUE)
  list2env(list(done = done, status = status, shown_at = elapsed()), display)
}

close_map_display <- function(display) {
  clear_bar(display)
  lapply(names(display$printed), finish_item, display = display)
}
