# A station keeps one runner (see map_runner.R) at work, and replaces it when need be. The session
# has a station for each share of its devices, and a daemon has one.
#
# The two talk through files in a private folder, and through the runner's standard streams. So
# there is no socket that another user could reach. While the runner is busy, `item` is a number.

seconds_to_start_runner <- 600

# `plan` is from write_plan(), and `share` from share_devices().
new_station <- function(plan, share, folder) {
  rlang::new_environment(list(plan = plan, share = share, parent_folder = folder))
}

station_file <- function(station, name) file.path(station$folder, name)

start_runner <- function(station) {
  station$folder <- tempfile("runner", station$parent_folder)
  dir.create(station$folder, showWarnings = FALSE, mode = "0700")
  check_temporary_folder(station$folder)
  own <- list(plan = station$plan$file, devices = station$share$devices, learnt = station$learnt)
  write_value(own, station_file(station, "own"))
  env <- c(
    station$share$env,
    KERASFLEET_INSIDE_RUN = cluster_identity(), # An item's fit joins no cluster.
    PYTHONUNBUFFERED = "1",
    station$plan$env
  )
  station$process <- start_r(
    "kerasfleet:::serve_items(commandArgs(TRUE))",
    normalizePath(station$folder),
    station$folder,
    env[!duplicated(names(env))],
    stdin = "|",
    stdout = "|",
    stderr = "|"
  )
  station$input <- station$process$get_input_connection()
  station$pipes <- list(
    stdout = station$process$get_output_connection(),
    stderr = station$process$get_error_connection()
  )
  station$started <- station$is_stopping <- FALSE
  station$starting_for <- station$frozen_for <- 0
}

end_runner <- function(station) {
  if (!is.null(station$process)) {
    end_r(station$process)
    lapply(c(list(station$input), station$pipes), close)
    if (file.exists(spent <- station_file(station, "spent"))) {
      station$learnt <- tryCatch(read_value(spent), error = do_nothing)
    }
    unlink(station$folder, recursive = TRUE)
  }
  station$process <- station$input <- station$pipes <- station$item <- station$order <- NULL
}

give_order <- function(station, order) {
  has_rested <- elapsed() - (station$ended_item_at %||% 0) > 0.1
  if (is.null(station$process) || (has_rested && !station$process$is_alive())) {
    end_runner(station)
    start_runner(station)
  }
  write_value(order, station_file(station, "order"))
  station$order <- order
  station$item <- order$item
  station$last_output <- NULL
  tryCatch(processx::conn_write(station$input, as.raw(10)), error = do_nothing) # It may have died.
}

# On SIGTERM a fit saves its checkpoint and ends R.
ask_to_stop <- function(station) {
  if (!is.null(station$item) && !station$is_stopping) {
    station$is_stopping <- TRUE
    station$process$signal(tools::SIGTERM)
  }
}

# Waits until one of the busy stations may have news.
await_news <- function(stations, milliseconds) {
  pipes <- unlist(lapply(stations, function(station) station$pipes), recursive = FALSE)
  processx::poll(pipes, milliseconds)
}

# What has happened to a busy station's `item` since the last call: the bytes that it has printed,
# as `output`, and its latest `epoch`. If it has ended, there is also the file of its `outcome`,
# which the caller must remove, or its `loss`, which completes "Its process ...".
station_news <- function(station) {
  item <- station$item
  outcome <- station_file(station, "outcome")
  has_outcome <- file.exists(outcome)
  is_lost <- !has_outcome && is_runner_lost(station)
  has_outcome <- has_outcome || (is_lost && file.exists(outcome))
  news <- list(item = item, output = read_output(station))
  if (has_outcome) {
    news$outcome <- file.path(station$parent_folder, paste0("outcome-", item))
    file.rename(outcome, news$outcome)
    station$item <- NULL
    station$started <- TRUE
    station$ended_item_at <- elapsed()
    station$order <- NULL
  } else if (is_lost && !station$is_stopping && file.exists(station_file(station, "spent"))) {
    order <- station$order # The runner has ended on purpose, before it read this.
    end_runner(station)
    give_order(station, order)
  } else if (is_lost) {
    news$loss <- describe_lost_runner(station)
    end_runner(station)
  } else {
    if (file.exists(epoch <- station_file(station, "epoch"))) {
      news$epoch <- suppressWarnings(tryCatch(readLines(epoch)[1], error = do_nothing))
    }
    if (!processx::conn_is_incomplete(station$pipes$stdout)) {
      station$process$wait(20) # A pipe that has been closed ends every wait at once.
    }
  }
  news
}

is_runner_lost <- function(station) {
  station$started <- station$started || file.exists(station_file(station, "started"))
  watch_processes(station, list(station))
  station$starting_for > seconds_to_start_runner ||
    !station$process$is_alive() ||
    is_frozen(station)
}

describe_lost_runner <- function(station) {
  if (station$starting_for > seconds_to_start_runner) {
    return(sprintf("did not start within %d s", seconds_to_start_runner))
  }
  text <- iconv(rawToChar(as.raw(station$last_output)), to = "UTF-8", sub = "?")
  lines <- trimws(strsplit(text, "\n")[[1]])
  describe_lost_process(station, utils::tail(lines[nzchar(lines)], 10))
}

# The bytes that are waiting in each of the runner's pipes. A runner that prints without a pause
# cannot keep this from returning. Each call of processx takes a tenth of a millisecond, which
# counts for an empty item.
read_output <- function(station) {
  output <- lapply(station$pipes, function(pipe) {
    pieces <- list(processx::conn_read_bytes(pipe))
    is_last <- function(piece) !length(piece) || identical(piece, wake_up_byte)
    while (length(pieces) < 256 && !is_last(pieces[[length(pieces)]])) {
      pieces[[length(pieces) + 1]] <- processx::conn_read_bytes(pipe)
    }
    unlist(pieces)
  })
  output <- lapply(output, function(bytes) bytes[bytes != as.raw(0) & bytes != wake_up_byte])
  if (sum(lengths(output))) {
    station$last_output <- utils::tail(c(station$last_output, output$stdout, output$stderr), 4000)
  }
  output
}

# The pool (see map_loop.R) of this machine.
local_pool <- function(map) {
  shares <- map$shares %||% share_devices(map$devices, map$devices_each, call = map$call)
  plan <- write_plan(map)
  stations <- lapply(utils::head(shares, length(map$queue)), new_station, plan = plan, map$folder)
  busy <- function() Filter(function(station) !is.null(station$item), stations)
  tend <- function(is_stopping) {
    for (station in stations) {
      if (is_stopping) {
        ask_to_stop(station)
      } else if (is.null(station$item) && length(map$queue)) {
        give_order(station, next_order(map))
      }
    }
    if (length(working <- busy())) {
      await_news(working, 100)
    }
    for (station in working) {
      take_news(map, station_news(station))
    }
    length(busy()) > 0 || (!is_stopping && length(map$queue) > 0)
  }
  list(tend = tend, close = function() lapply(stations, end_runner))
}
