# The session's loop in fleet_map(): has a pool run the items, and collects what comes back.
#
# A pool is this machine's runners (map_station.R) or the user's daemons (map_daemons.R). It is a
# list of two functions:
#
# * `tend(is_stopping)` hands out items from next_order(), waits briefly, and passes each piece of
#   news to take_news(). It returns whether it has more to do. While `is_stopping`, it has the
#   running items save their work and end.
# * `close()` ends its processes.

tries_per_item <- 3
seconds_to_stop <- 25 # Slurm kills a job 30 seconds after its signal.

# Returns each item's value or error. Interrupts are held back, and counted at check_endings(). So
# at no moment can one lose a result.
run_map <- function(map) {
  if (!length(map$items)) {
    return(list())
  }
  suspendInterrupts({
    map$folder <- tempfile("map", tempdir(check = TRUE))
    on.exit(close_map(map))
    map$capture <- capture_map(map)
    map$listener <- listen_for_signals()
    dir.create(map$folder, showWarnings = FALSE, mode = "0700")
    check_temporary_folder(map$folder, map$call)
    map$display <- new_map_display(map)
    open_map_checkpoint(map)
    map$queue <- which(!lengths(map$outcomes))
    if (length(map$queue) && !check_endings(map)) {
      tryCatch(run_items(map), interrupt = function(condition) count_interrupt(map))
    }
    results <- map_results(map)
    check_endings(map)
    close_map(map)
    if (!is.null(map$signal) && !map$is_nested) {
      done <- sum(vapply(map$outcomes, function(outcome) is.null(outcome$error), TRUE))
      quit_after_signal(map$signal, sprintf("%d of %d items", done, length(results)))
    }
  })
  results
}

run_items <- function(map) {
  pool <- if (is.null(map$compute)) local_pool(map) else daemon_pool(map)
  on.exit(tryCatch(stop_pool(map, pool), finally = pool$close()))
  while (pool$tend(FALSE) && !check_endings(map) && is.null(map$fatal)) {
    show_progress(map$display)
  }
}

# A second Ctrl-C does not wait for the running fits' checkpoints.
stop_pool <- function(map, pool) {
  map$is_stopping <- TRUE
  deadline <- elapsed() + seconds_to_stop
  while (pool$tend(TRUE) && elapsed() < deadline && map$interrupts < 2) {
    check_endings(map)
  }
  close_map_display(map$display)
}

close_map <- function(map) {
  unlink(map$folder, recursive = TRUE)
  if (!is.null(map$listener)) {
    map$listener$close()
    map$signal <- map$listener$heard()
    map$listener <- NULL
  }
}

# R cannot catch a scheduler's signal, so Python does. Where reticulate provides Python, Keras's
# package must first have said what it needs.
listen_for_signals <- function() {
  if (is.null(chosen_python()) && !nzchar(Sys.getenv("RETICULATE_PYTHON"))) {
    loadNamespace(keras_package())
  }
  listener <- import_core("kerasfleet.ending.between_runs")$Listener()
  list(heard = listener$heard, close = listener$close, is_nested = listener$is_nested)
}

# Notes a Ctrl-C or a scheduler's signal, after a sleep of so many `seconds`. Returns whether there
# has been either. Any other Sys.sleep() would be broken off, even while interrupts are held back.
check_endings <- function(map, seconds = 0) {
  map$is_nested <- map$listener$is_nested
  map$signal <- map$listener$heard()
  tryCatch(allowInterrupts(Sys.sleep(seconds)), interrupt = \(condition) count_interrupt(map))
  map$interrupts > 0 || !is.null(map$signal)
}

count_interrupt <- function(map) map$interrupts <- map$interrupts + 1

# `news` is from station_news().
take_news <- function(map, news) {
  item <- news$item
  show_news(map$display, news)
  if (!is.null(map$outcomes[[item]])) {
    return() # A daemon that was given up has answered after all.
  }
  if (!is.null(news$outcome)) {
    take_outcome(map, item, news$outcome)
  } else if (!is.null(news$loss)) {
    take_loss(map, item, news$loss)
  }
}

take_outcome <- function(map, item, path) {
  outcome <- read_outcome(path)
  if (isTRUE(outcome$is_current)) {
    unlink(path)
    finish_item(map$display, item)
    return(take_checked(map, item))
  }
  conditions <- outcome$conditions
  outcome$conditions <- NULL
  map$outcomes[[item]] <- outcome
  map$queue <- map$queue[map$queue != item]
  if (isTRUE(outcome$is_fatal)) {
    map$fatal <- outcome$error
  } else if (is.null(outcome$error)) {
    store_outcome(map, item, path, outcome)
  }
  unlink(path)
  finish_item(map$display, item)
  signal_again(conditions)
}

take_loss <- function(map, item, ending) {
  finish_item(map$display, item)
  # A scheduler signals all of a job's processes, so the loss may be the first sign of an ending.
  if (isTRUE(map$is_stopping) || check_endings(map)) {
    return()
  }
  map$losses[[item]] <- map$losses[[item]] + 1L
  if (map$losses[[item]] < tries_per_item) {
    map$queue <- c(item, map$queue)
    text <- sprintf("Starting item %d again, since its process %s", item, ending)
    signal_notice(list(what = "message", kind = "process", text = text))
  } else {
    text <- sprintf("%d processes were lost on this item. The last %s", tries_per_item, ending)
    map$outcomes[[item]] <- list(error = rlang::error_cnd(error_class("process"), message = text))
  }
}

map_results <- function(map) {
  unfinished <- map$fatal %||%
    rlang::error_cnd(
      error_class("unfinished"),
      message = "fleet_map() was interrupted before this item had finished."
    )
  map$outcomes[!lengths(map$outcomes)] <- list(list(error = unfinished))
  lapply(seq_along(map$outcomes), function(item) {
    outcome <- map$outcomes[[item]]
    outcome$error %||% if (length(outcome$models)) with_models(map, item) else outcome$value
  })
}
