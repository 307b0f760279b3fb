# A runner is one R process of fleet_map(): a mirai daemon with a compute profile of its own.
# It is started by start_r() and not by mirai, so that it has its own devices, dies with the
# session, and can be killed. While it is busy, `item` is a number and `answer` is the mirai.

seconds_to_start_runner <- 600

start_runner <- function(share, folder, call) {
  dir.create(folder, showWarnings = FALSE, recursive = TRUE)
  check_temporary_folder(folder, call)
  runner <- rlang::new_environment(list(devices = share$devices, profile = basename(tempfile())))
  runner$started <- FALSE
  runner$starting_for <- runner$frozen_for <- 0
  url <- mirai::local_url()
  keeping_random_stream(mirai::daemons(url = url, dispatcher = FALSE, .compute = runner$profile))
  env <- c(
    share$env,
    RETICULATE_PYTHON = chosen_python(),
    KERASFLEET_INSIDE_RUN = cluster_identity() # An item's fit joins no cluster.
  )
  code <- "mirai::daemon(commandArgs(TRUE), dispatcher = FALSE, cleanup = FALSE)"
  withCallingHandlers(
    runner$process <- start_r(code, url, folder, env),
    error = function(condition) end_runner(runner)
  )
  runner
}

send_item <- function(runner, map, item) {
  order <- list(
    update = capture_update(NULL, capture_item(map, map$items[[item]])),
    seed = map$seeds[[item]],
    kinds = RNGkind(),
    devices = runner$devices,
    is_seeded = map$is_seeded,
    python = python_wishes()
  )
  arguments <- list(run_item = run_item, order = order)
  runner$answer <- mirai::mirai(run_item(order), .args = arguments, .compute = runner$profile)
  runner$item <- item
}

# How a busy runner has been lost, to complete "Its process ...". NULL if it has not.
runner_loss <- function(runner) {
  runner$started <- runner$started || mirai::status(runner$profile)$connections > 0
  if (runner$starting_for > seconds_to_start_runner) {
    sprintf("did not start within %d s", seconds_to_start_runner)
  } else if (!runner$process$is_alive() || is_frozen(runner) || !mirai::unresolved(runner$answer)) {
    if (!is.raw(runner$answer$data)) describe_lost_process(runner)
  }
}

end_runner <- function(runner) {
  if (!is.null(runner$process)) {
    end_r(runner$process)
  }
  if (mirai::daemons_set(runner$profile)) {
    mirai::daemons(0, .compute = runner$profile)
  }
  runner$process <- runner$item <- runner$answer <- NULL
}

# Runs in the runner. Returns, serialized, the item's `value` or `error`, and its `conditions`.
run_item <- function(order) {
  if (is.null(current_fleet())) {
    the$fleet <- new_fleet()
    follow_python_wishes(order$python)
  }
  the$fleet$devices <- order$devices
  the$fleet$is_seeded <- order$is_seeded
  outcome <- keeping_conditions({
    suppressPackageStartupMessages(apply_update(order$update))
    start_afresh(order)
    pack_value(globalenv()$.kerasfleet_item())
  })
  outcome$error <- without_python(outcome$error)
  serialize(outcome, NULL, xdr = FALSE)
}

# Makes an item's names and random numbers independent of the items before it.
start_afresh <- function(order) {
  the$report <- NULL
  gc() # A fork by the item, as by mclapply(), would abort if it collected mirai's objects.
  if (order$python$keras == "keras3") {
    keras3::clear_session(free_memory = FALSE)
    keras3::set_random_seed(order$seed)
  } else {
    keras::k_clear_session()
    keras::keras$utils$set_random_seed(order$seed)
  }
  suppressWarnings(set.seed(order$seed, order$kinds[[1]], order$kinds[[2]], order$kinds[[3]]))
}
