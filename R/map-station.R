# A station keeps one runner (see map-runner.R) at work, and replaces it when need be. The session
# has a station for each share of its devices, and a daemon has one. While the runner is busy,
# `item` is that item's number.

seconds_to_start_runner <- 600

# `plan` has the `file`, `env` and `output` of new_orders(), and `share` is from share_devices().
new_station <- function(plan, share, folder) {
  rlang::new_environment(list(plan = plan, share = share, parent_folder = folder))
}

start_runner <- function(station) {
  station$folder <- tempfile("runner", station$parent_folder)
  dir.create(station$folder, showWarnings = FALSE, mode = "0700")
  check_temporary_folder(station$folder)
  env <- c(
    station$share$env,
    KERASFLEET_INSIDE_RUN = cluster_identity(), # An item's fit joins no cluster.
    PYTHONUNBUFFERED = "1",
    station$plan$env
  )
  env <- env[!duplicated(names(env))]
  station$runner <- start_child(serve_items, station$folder, env, output = station$plan$output)
  station$is_stopping <- FALSE
  own <- list(plan = station$plan$file, learnt = station$learnt)
  own[c("devices", "launcher")] <- list(station$share$devices, station$share$launcher)
  ask_child(station$runner, as_message(c(own, outcome_file = outcome_file(station))))
}

outcome_file <- function(station) file.path(station$folder, "outcome")

end_runner <- function(station) {
  if (!is.null(station$runner)) {
    end_child(station$runner, has_launcher = !is.null(station$share$launcher))
    unlink(station$folder, recursive = TRUE)
  }
  station$runner <- station$item <- station$answer <- NULL
}

give_order <- function(station, order) {
  has_rested <- elapsed() - (station$ended_item_at %||% 0) > 0.1
  if (is.null(station$runner) || (has_rested && !is_reachable(station$runner))) {
    end_runner(station)
    start_runner(station)
  }
  runner <- station$runner
  runner$last_output <- NULL
  station$item <- order$item
  station$answer <- ask_child(runner, as_message(order))
}

# On SIGTERM a fit saves its checkpoint and ends R.
ask_to_stop <- function(station) {
  if (!is.null(station$item) && !station$is_stopping) {
    station$is_stopping <- TRUE
    station$runner$process$signal(tools::SIGTERM)
  }
}

# Waits until one of the busy stations may have news.
await_news <- function(stations, milliseconds) {
  poll_children(lapply(stations, function(station) station$runner), milliseconds)
}

# What has happened to a busy station's `item` since the last call: the bytes that it has printed,
# as `output`, and its latest `epoch`. If it has ended, there is also the file of its `outcome`,
# which the caller must remove, or its `loss`, which completes "Its process ...", or the error with
# which its launcher has failed, as `lost_machine`.
station_news <- function(station) {
  runner <- station$runner
  answer <- station$answer$value
  is_late <- runner$starting_for > seconds_to_start_runner
  is_lost <- is.null(answer) && (is_late || !is_reachable(runner))
  news <- list(item = station$item, output = take_output(runner), epoch = runner$note)
  if (!is.null(answer$lost_machine)) {
    news$lost_machine <- station$lost_machine <- answer$lost_machine
    station$item <- NULL
  } else if (!is.null(answer) || (is_lost && file.exists(outcome_file(station)))) {
    news$outcome <- file.path(station$parent_folder, paste0("outcome-", station$item))
    file.rename(outcome_file(station), news$outcome)
    station$item <- NULL
    station$ended_item_at <- elapsed()
    station$learnt <- answer$learnt %||% station$learnt
  } else if (is_late) {
    news$loss <- sprintf("did not start within %d s", seconds_to_start_runner)
  } else if (is_lost) {
    news$loss <- describe_lost_child(runner)
  }
  if (is_lost || runner$is_spent || !is.null(news$lost_machine)) {
    end_runner(station)
  }
  news
}

note_lost_station <- function(map, station, has_others) {
  if (!has_others) {
    return(note_fatal_error(map$ledger, station$lost_machine))
  }
  text <- sprintf(
    "The machine of `%s` is given up, and its item goes to another. %s",
    station$share$name,
    conditionMessage(station$lost_machine)
  )
  signal_notice(list(what = "warning", kind = "launcher", text = text))
}

# The pool (see map-loop.R) of this machine. `shares` is from share_devices().
local_pool <- function(map, shares) {
  orders <- new_orders(map, is_remote = FALSE)
  stations <- lapply(shares, new_station, plan = orders[c("file", "env", "output")], map$folder)
  busy <- function() Filter(function(station) !is.null(station$item), stations)
  tend <- function(is_stopping) {
    for (station in stations) {
      if (is_stopping) {
        ask_to_stop(station)
      } else if (is.null(station$item) && waiting_count(map$ledger)) {
        give_order(station, order_for(orders, next_item(map$ledger)))
      } else if (is.null(station$item) && !is.null(station$share$launcher)) {
        end_runner(station) # Others may be waiting for those GPUs.
      }
    }
    if (length(working <- busy())) {
      await_news(working, 100)
    }
    for (station in working) {
      take_news(map, news <- station_news(station), is_stopping)
      if (!is.null(news$lost_machine)) {
        stations <<- Filter(function(its) is.null(its$lost_machine), stations)
        note_lost_station(map, station, has_others = length(stations) > 0)
      }
    }
    length(busy()) > 0 || (!is_stopping && waiting_count(map$ledger) > 0)
  }
  list(tend = tend, close = function() lapply(stations, end_runner))
}
