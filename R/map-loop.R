# The session's loop in fleet_map(): has a pool run the items, and collects what comes back.
#
# A `map` is a list of the call's parts, each of which owns its state:
#
# * `work`, which never changes, is what is to be computed (map-orders.R).
# * `ledger` says where each item stands (map-ledger.R).
# * `endings` hears of Ctrl-C and of signals (map-endings.R).
# * `store` is the checkpoint, or NULL (map-checkpoint.R).
# * `display` shows progress, and what the items print (map-display.R).
# * `folder` has the call's temporary files.
#
# A pool is this machine's runners (map-station.R) or the user's daemons (daemon-pool.R). It is a
# list of two functions:
#
# * `tend(is_stopping)` hands out items, waits briefly, and passes each piece of news to
#   take_news(). It returns whether it has more to do. While `is_stopping`, it has the running items
#   save their work and end.
# * `close()` ends its processes.

seconds_to_stop <- 25 # Slurm kills a job 30 seconds after its signal.

# Returns the `results`, which are each item's value or error, with the `ledger` and the `endings`.
# `open_pool(map)` is called only if some item has to run.
run_map <- function(work, open_pool, checkpoint, logs, on_daemons) {
  suspendInterrupts({
    folder <- tempfile("map", tempdir(check = TRUE))
    withr::defer(unlink(folder, recursive = TRUE))
    work <- with_capture(work)
    endings <- listen_for_endings()
    withr::defer(stop_listening(endings))
    dir.create(folder, showWarnings = FALSE, mode = "0700")
    check_temporary_folder(folder, work$call)
    map <- list(work = work, endings = endings, folder = folder)
    map$display <- new_map_display(length(work$items), logs, work$call)
    map$store <- if (!is.null(checkpoint)) open_store(work, checkpoint, c(logs, folder), on_daemons)
    map$ledger <- new_ledger(stored_outcomes(map$store, length(work$items)))
    if (waiting_count(map$ledger) && !check_endings(endings)) {
      tryCatch(run_items(map, open_pool(map)), interrupt = \(condition) count_interrupt(endings))
    }
    results <- close_ledger(map$ledger, model_loader(work, endings))
    check_endings(endings)
    unlink(folder, recursive = TRUE)
    stop_listening(endings)
    if (!is.null(endings$signal) && !endings$is_nested) {
      done <- length(results) - length(failed_items(map$ledger))
      quit_after_signal(endings$signal, sprintf("%d of %d items", done, length(results)))
    }
  })
  list(results = results, ledger = map$ledger, endings = endings)
}

run_items <- function(map, pool) {
  force(pool)
  on.exit(tryCatch(stop_pool(map, pool), finally = pool$close()))
  while (pool$tend(FALSE) && !check_endings(map$endings) && is.null(map$ledger$fatal)) {
    show_progress(map$display, finished_count(map$ledger))
  }
}

# A second Ctrl-C does not wait for the running fits' checkpoints.
stop_pool <- function(map, pool) {
  deadline <- elapsed() + seconds_to_stop
  while (pool$tend(TRUE) && elapsed() < deadline && map$endings$interrupts < 2) {
    check_endings(map$endings)
  }
  close_map_display(map$display)
}

# `news` is from station_news().
take_news <- function(map, news, is_stopping) {
  item <- news$item
  show_news(map$display, news)
  if (is_finished(map$ledger, item)) {
    return() # A daemon that was given up has answered after all.
  }
  if (!is.null(news$outcome)) {
    take_outcome(map, item, news$outcome)
  } else if (!is.null(news$lost_machine)) {
    finish_item(map$display, item)
    put_back(map$ledger, item)
  } else if (!is.null(news$loss)) {
    finish_item(map$display, item)
    # A scheduler signals all of a job's processes, so the loss may be the first sign of an ending.
    if (!is_stopping && !check_endings(map$endings)) note_loss(map$ledger, item, news$loss)
  }
}

take_outcome <- function(map, item, path) {
  outcome <- read_outcome(path)
  conditions <- outcome$conditions
  outcome$conditions <- NULL
  if (isTRUE(outcome$is_current)) {
    outcome <- checked_outcome(map$store, item)
  } else if (is.null(outcome$error) && !is.null(map$store)) {
    store_outcome(map$store, item, path, outcome)
  }
  if (is.null(outcome)) {
    put_back(map$ledger, item)
  } else {
    note_outcome(map$ledger, item, outcome)
  }
  unlink(path)
  finish_item(map$display, item)
  signal_again(conditions)
}
