# The pool (see map-loop.R) of the user's mirai daemons.
#
# An item runs in a station's runner on the daemon, and a task of mirai's is a *visit* to that
# station (see daemon-visit.R). A visit waits there until its item ends. It returns earlier only
# because a daemon can say nothing during a task: to bring output or progress, or to show that it is
# alive.
#
# mirai cannot address one daemon. So there are as many visits out as daemons, and each daemon has
# one. A daemon that has reported being idle is free to take the next visit, which therefore carries
# an order. If that reaches another daemon all the same, it is declined, and is sent again.

seconds_of_silence <- 60 # after which an item is given up
visits_per_silence <- 6 # A daemon that has nothing to say still reports so often in that time.
seconds_after_drop <- 5 # how late a report may be, once some daemon's connection has dropped

as_compute <- function(x, has_devices, call = caller_env()) {
  if (is.null(x)) {
    return(NULL)
  }
  if (!rlang::is_string(x) || !nzchar(x)) {
    abort_must_be(x, "the name of a mirai compute profile", arg = ".compute", call = call)
  }
  rlang::check_installed("mirai (>= 2.5.0)", "for `.compute`.", call = call)
  if (!mirai::daemons_set(x)) {
    abort_argument(
      c(
        "{.arg .compute} is {.val {x}}, but that profile has no daemons.",
        i = "Call {.code mirai::daemons(..., .compute = \"{x}\")} first."
      ),
      call = call
    )
  }
  if (has_devices) {
    abort_argument(
      c(
        "{.arg devices} and {.arg devices_each} cannot be given with {.arg .compute}.",
        i = "Each daemon uses all the devices that it sees. Start one for each share of them."
      ),
      call = call
    )
  }
  x
}

# mirai authenticates no daemon, so only the permissions of a folder can keep other users out.
check_daemons_address <- function(compute, is_trusted, call = caller_env()) {
  variable <- tolower(trimws(Sys.getenv("KERASFLEET_TRUSTED_NETWORK")))
  if (is.null(compute) || is_trusted %||% (variable %in% c("true", "1"))) {
    return()
  }
  url <- mirai::nextget("url", .compute = compute)
  if (!is_private_socket(url)) {
    abort_argument(
      c(
        "The daemons of {.val {compute}} connect at {.val {url}}, which needs a trusted network.
         Whoever can reach that address can receive items, and answer with code.",
        i = 'Give {.fn mirai::daemons} a socket in a folder of your own, as
             {.code vignette("tuning")} shows.',
        i = "If only people whom you trust can reach it, give {.code .trusted_network = TRUE}, or
             set {.code KERASFLEET_TRUSTED_NETWORK=true}."
      ),
      call = call
    )
  }
}

is_private_socket <- function(url) {
  if (is_windows() || !rlang::is_string(url) || !grepl("^(ipc|unix)://", url)) {
    return(FALSE)
  }
  info <- file.info(dirname(sub("^[a-z]+://", "", url)))
  is_closed <- bitwAnd(as.integer(info$mode), strtoi("077", 8)) == 0
  isTRUE(is_closed && info$uid == file.info(tempdir())$uid)
}

# `running` has, for each item that is out, how long it has been `silent_for`, and its `patience`.
daemon_pool <- function(map, compute) {
  pool <- rlang::new_environment(list(map = map, compute = compute, id = new_id()))
  pool$orders <- new_orders(map, is_remote = TRUE)
  pool$visits <- pool$running <- pool$wishes <- list()
  pool$tended_at <- elapsed()
  pool$alone_for <- pool$visit_count <- 0
  pool$is_stopping <- FALSE
  list(
    tend = function(is_stopping) tend_daemons(pool, is_stopping),
    close = function() lapply(pool$visits, function(visit) mirai::stop_mirai(visit$task))
  )
}

new_id <- function() paste(Sys.info()[["nodename"]], Sys.getpid(), basename(tempfile("")))

tend_daemons <- function(pool, is_stopping) {
  # A long gap counts for little, so that no daemon is blamed if the session was suspended.
  passed <- min(abs(elapsed() - pool$tended_at), 1)
  pool$tended_at <- elapsed()
  status <- mirai::status(pool$compute)
  connections <- max(as.integer(status$connections), 0, na.rm = TRUE)
  # Only mirai's dispatcher can recall a visit. Without one, a visit has to be short.
  can_recall <- !is.null(status$mirai)
  if (is_stopping && !pool$is_stopping && can_recall) {
    recall_visits(pool)
  }
  pool$is_stopping <- is_stopping
  pool$visit_seconds <- if (can_recall && !is_stopping) {
    seconds_of_silence / visits_per_silence
  } else {
    0.5
  }
  while (length(pool$visits) < connections) {
    send_visit(pool)
  }
  is_back <- !vapply(pool$visits, function(visit) mirai::unresolved(visit$task), TRUE)
  back <- pool$visits[is_back]
  pool$visits <- pool$visits[!is_back]
  lapply(back, take_report, pool)
  if (!length(back)) {
    check_endings(pool$map$endings, 0.01)
  }
  pool$alone_for <- if (length(back)) 0 else pool$alone_for + passed
  if (is_stopping) {
    pool$stopping_for <- (pool$stopping_for %||% 0) + passed
    # A daemon that still has a runner keeps saying so. A daemon that does not answer is left.
    is_quiet <- pool$stopping_for > (pool$busy_at %||% 0) + seconds_after_drop
    return(length(pool$clean) < connections && !is_quiet)
  }
  give_up_silent_items(pool, passed)
  check_for_daemons(pool)
  length(pool$running) > 0 || waiting_count(pool$map$ledger) > 0
}

# mirai drops the report of a recalled visit, so the next visit asks for its news again.
recall_visits <- function(pool) {
  is_recalled <- vapply(pool$visits, function(visit) mirai::stop_mirai(visit$task), TRUE)
  pool$recalled <- vapply(pool$visits[is_recalled], `[[`, 0, "number")
  pool$visits <- pool$visits[!is_recalled]
}

# `wishes` has the latest reports of the daemons that are between two visits.
send_visit <- function(pool) {
  wish <- if (length(pool$wishes)) pool$wishes[[1]]
  pool$wishes <- pool$wishes[-1]
  pool$visit_count <- pool$visit_count + 1
  message <- list(
    id = pool$id,
    version = our_version(),
    number = pool$visit_count,
    seconds = pool$visit_seconds,
    has_items = waiting_count(pool$map$ledger) > 0,
    is_stopping = pool$is_stopping,
    recalled = pool$recalled
  )
  if (!pool$is_stopping && isTRUE(wish$is_idle) && message$has_items) {
    message$order <- order_for(pool$orders, next_item(pool$map$ledger))
    if (!wish$has_plan) {
      bytes <- readBin(pool$orders$file, "raw", file.size(pool$orders$file))
      message$plan <- c(list(bytes = bytes), pool$orders[c("env", "output")])
    }
    # Data takes its time to cross a slow link.
    patience <- seconds_of_silence + as.numeric(utils::object.size(message)) / 2^18
    pool$running[[as.character(message$order$item)]] <- list(silent_for = 0, patience = patience)
  }
  task <- mirai::mirai(
    visit_from_afar(message),
    .args = list(visit_from_afar = visit_from_afar, message = message),
    .compute = pool$compute
  )
  visit <- list(task = task, number = message$number, item = message$order$item)
  pool$visits <- c(pool$visits, list(visit))
}

take_report <- function(visit, pool) {
  ledger <- pool$map$ledger
  report <- visit$task$data
  if (mirai::is_mirai_error(report)) {
    text <- paste("A daemon cannot run items:", conditionMessage(report))
    note_fatal_error(ledger, rlang::error_cnd(error_class("setup"), message = text))
  } else if (mirai::is_error_value(report)) {
    patience <- pool$visit_seconds + seconds_after_drop
    pool$running <- lapply(pool$running, replace, "patience", patience)
    lose_item(pool, visit$item, "was on a daemon that was lost")
  } else {
    pool$has_met_daemon <- TRUE
    pool$wishes <- c(pool$wishes, list(report[c("is_idle", "has_plan")]))
    if (report$is_clean) {
      pool$clean <- union(pool$clean, report$daemon)
    } else {
      pool$busy_at <- pool$stopping_for
    }
    if (report$has_declined && !is.null(pool$running[[as.character(visit$item)]])) {
      pool$running[[as.character(visit$item)]] <- NULL
      put_back(ledger, visit$item)
    }
    lapply(report$news, take_daemons_news, pool)
  }
}

take_daemons_news <- function(news, pool) {
  key <- as.character(news$item)
  is_over <- !is.null(news$outcome) || !is.null(news$loss)
  if (is.null(pool$running[[key]])) {
    news$loss <- NULL # It has been given up already.
  } else {
    pool$running[[key]] <- if (!is_over) list(silent_for = 0, patience = seconds_of_silence)
  }
  if (!is.null(news$outcome)) {
    path <- tempfile("outcome", pool$map$folder)
    writeBin(news$outcome, path)
    news$outcome <- path
  }
  take_news(pool$map, news, pool$is_stopping)
}

give_up_silent_items <- function(pool, passed) {
  for (key in names(pool$running)) {
    running <- pool$running[[key]]
    pool$running[[key]]$silent_for <- running$silent_for + passed
    if (running$silent_for > running$patience) {
      lose_item(pool, as.integer(key), "was on a daemon that was lost, or has fallen silent")
    }
  }
}

lose_item <- function(pool, item, ending) {
  if (!is.null(item) && !is.null(pool$running[[as.character(item)]])) {
    pool$running[[as.character(item)]] <- NULL
    take_news(pool$map, list(item = item, loss = ending), pool$is_stopping)
  }
}

# The first daemon may be a job that waits in a scheduler's queue.
check_for_daemons <- function(pool) {
  limit <- getOption("kerasfleet.daemon_wait", if (isTRUE(pool$has_met_daemon)) 60 else 3600)
  if (pool$alone_for > 10 && !length(pool$running) && !isTRUE(pool$has_told)) {
    pool$has_told <- TRUE
    text <- sprintf("Waiting for a daemon of \"%s\", for up to %g s.", pool$compute, limit)
    signal_notice(list(what = "message", kind = "daemons", text = text))
  }
  if (pool$alone_for > limit && !length(pool$running)) {
    error <- rlang::error_cnd(
      error_class("process"),
      message = sprintf("No daemon of \"%s\" has answered for %g s.", pool$compute, limit),
      body = c(i = "See mirai::status(). The option `kerasfleet.daemon_wait` sets this time.")
    )
    note_fatal_error(pool$map$ledger, error)
  }
}
