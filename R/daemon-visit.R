# The code that runs on a mirai daemon: one visit to its station. The other side is in
# daemon-pool.R.

our_version <- function() unname(getNamespaceVersion("kerasfleet"))

# This is what mirai sends, so it must work where kerasfleet is missing. Loading kerasfleet sets
# environment variables, which the daemon is not to keep.
visit_from_afar <- function(message) {
  if (!isNamespaceLoaded("kerasfleet")) {
    before <- names(Sys.getenv())
    if (!requireNamespace("kerasfleet", quietly = TRUE)) {
      stop("kerasfleet is not installed on ", Sys.info()[["nodename"]], ".")
    }
    Sys.unsetenv(setdiff(names(Sys.getenv()), before))
  }
  version <- getNamespaceVersion("kerasfleet")
  if (version != message$version) {
    stop(Sys.info()[["nodename"]], " has kerasfleet ", version, ", and not ", message$version, ".")
  }
  suspendInterrupts(asNamespace("kerasfleet")$visit_station(message))
}
environment(visit_from_afar) <- baseenv()

# Takes the message's `plan` and `order`, if it has them, and reports within its `seconds`. The
# station of a map whose `id` is another has been left by a session that is gone.
visit_station <- function(message) {
  the$daemon_id <- the$daemon_id %||% new_id()
  if (!identical(the$station$map_id, message$id)) {
    close_station()
  }
  if (!is.null(message$plan) && is.null(the$station)) {
    open_station(message$id, message$plan)
  }
  station <- the$station
  has_declined <- !is.null(message$order) && (is.null(station) || !is.null(station$item))
  if (!is.null(message$order) && !has_declined) {
    keeping_random_stream(give_order(station, message$order))
  }
  if (message$is_stopping && !is.null(station)) {
    ask_to_stop(station)
  }
  # An idle daemon that is wanted for something returns soon, but lets the others get visits too.
  is_wanted <- is.null(station$item) && (message$has_items || message$is_stopping)
  news <- c(
    if (isTRUE(station$last_visit %in% message$recalled)) station$last_news,
    gather_news(
      station,
      if (has_declined) {
        0
      } else if (is_wanted) {
        0.1
      } else {
        message$seconds
      }
    )
  )
  if (!is.null(station)) {
    list2env(list(last_visit = message$number, last_news = news), station)
  }
  if (message$is_stopping && is.null(station$item)) {
    close_station()
  }
  list(
    daemon = the$daemon_id,
    news = news,
    has_declined = has_declined,
    has_plan = !is.null(the$station),
    is_idle = is.null(station$item),
    is_clean = message$is_stopping && is.null(the$station)
  )
}

open_station <- function(map_id, plan) {
  folder <- tempfile("map", tempdir(check = TRUE))
  dir.create(folder, mode = "0700")
  file <- file.path(folder, "plan")
  env <- c(plan$env, RETICULATE_PYTHON = chosen_python())
  the$station <- new_station(list(file = file, env = env, output = plan$output), NULL, folder)
  the$station$map_id <- map_id
  writeBin(plan$bytes, file)
}

close_station <- function() {
  if (!is.null(the$station)) {
    end_runner(the$station)
    unlink(the$station$parent_folder, recursive = TRUE)
    the$station <- NULL
  }
}

seconds_between_reports <- 2 # of output and progress

# Waits until the item ends, the `seconds` are over or the visit is recalled. Returns a list of
# station_news(), in which an outcome is its bytes.
gather_news <- function(station, seconds) {
  began <- elapsed()
  if (is.null(station$item)) {
    is_recalled(seconds)
    return(list())
  }
  all <- list()
  repeat {
    await_news(list(station), min(100, 1000 * seconds))
    news <- station_news(station)
    if (!is.null(path <- news$outcome)) {
      news$outcome <- readBin(path, "raw", file.size(path))
      unlink(path)
    }
    is_new <- sum(lengths(news$output)) > 0 || !identical(news$epoch, station$told_epoch)
    station$told_epoch <- news$epoch
    seconds <- min(seconds, if (is_new) seconds_between_reports)
    is_over <- is.null(station$item) || elapsed() > began + seconds || is_recalled()
    if (is_new || is_over) {
      all <- c(all, list(news))
    }
    if (is_over) {
      return(all)
    }
  }
}

# Sleeps for up to so many `seconds`. mirai recalls a task by an interrupt.
is_recalled <- function(seconds = 0) {
  tryCatch(!is.null(allowInterrupts(Sys.sleep(seconds))), interrupt = function(condition) TRUE)
}
