# The session's loop in fleet_map(): gives each item to a free runner (see map_runner.R), and
# collects what comes back.

tries_per_item <- 3

# Runs the items that have no outcome yet. Returns whether it was interrupted.
run_map <- function(map, shares) {
  map$queue <- which(vapply(map$outcomes, is.null, TRUE))
  if (!length(map$queue)) {
    return(FALSE)
  }
  map$shares <- utils::head(shares, length(map$queue))
  map$folder <- tempfile("map")
  map$runners <- list()
  map$bar <- cli::cli_progress_bar("Items", total = length(map$items), auto_terminate = FALSE)
  on.exit(end_runners(map))
  tryCatch(
    {
      while (suspendInterrupts(tend_runners(map))) {
        show_items_done(map)
        Sys.sleep(0.02)
      }
      FALSE
    },
    interrupt = function(condition) {
      suspendInterrupts(lapply(map$runners, collect_item, map))
      TRUE
    }
  )
}

# In a log, each update is a new line. So there the bar is updated only when an item finishes.
show_items_done <- function(map) {
  done <- sum(lengths(map$outcomes) > 0)
  if (cli::is_dynamic_tty() || done != (map$shown %||% done)) {
    cli::cli_progress_update(id = map$bar, set = done, force = !cli::is_dynamic_tty())
  }
  map$shown <- done
}

# Does what each runner needs now. Returns whether any is busy.
tend_runners <- function(map) {
  watch_processes(map, map$runners)
  for (place in seq_along(map$shares)) {
    runner <- map$runners[place][[1]]
    if (!is.null(runner$item) && !collect_item(runner, map)) {
      check_runner(runner, map)
    }
    if (is.null(runner$item) && length(map$queue)) {
      if (is.null(runner$process)) {
        runner <- map$runners[[place]] <- start_runner(map$shares[[place]], map$folder, map$call)
      }
      send_item(runner, map, map$queue[[1]])
      map$queue <- map$queue[-1]
    }
  }
  any(vapply(map$runners, function(runner) !is.null(runner$item), TRUE))
}

# Takes the outcome of a runner's item if that has arrived, and returns whether it has.
collect_item <- function(runner, map) {
  if (is.null(runner$item) || mirai::unresolved(runner$answer) || !is.raw(runner$answer$data)) {
    return(FALSE)
  }
  item <- runner$item
  outcome <- map$outcomes[[item]] <- unserialize(runner$answer$data)
  runner$item <- runner$answer <- NULL
  if (is.null(outcome$error)) {
    save_outcome(map, item)
  }
  signal_again(outcome$conditions)
  TRUE
}

# Ends a runner that is lost, and has its item start again.
check_runner <- function(runner, map) {
  ending <- runner_loss(runner)
  if (is.null(ending) || collect_item(runner, map)) {
    return()
  }
  item <- runner$item
  end_runner(runner)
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

end_runners <- function(map) {
  on.exit(suspendInterrupts({
    lapply(map$runners, end_runner)
    unlink(map$folder, recursive = TRUE)
    # A fork of this process, as by mclapply(), would abort if it collected mirai's objects.
    gc()
  }))
  # On SIGTERM a fit saves its checkpoint and ends R. A second Ctrl-C does not wait for that.
  busy <- Filter(function(runner) !is.null(runner$item), map$runners)
  for (runner in busy) {
    runner$process$signal(tools::SIGTERM)
  }
  deadline <- elapsed() + 10
  is_saving <- function() any(vapply(busy, function(runner) runner$process$is_alive(), TRUE))
  tryCatch(
    while (is_saving() && elapsed() < deadline) {
      Sys.sleep(0.02)
    },
    interrupt = do_nothing
  )
}
