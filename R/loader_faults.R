# Detects a loader that is frozen, has died or has not started in time, and describes the cause.
# A loader that is merely slow is left alone.

seconds_until_frozen <- 5
seconds_between_checks <- 0.25

# Updates how long each loader has been frozen or starting. A long gap between two checks counts
# for little, so that no loader is blamed if the session was suspended along with it.
watch_loaders <- function(pool) {
  now <- proc.time()[["elapsed"]]
  passed <- abs(now - (pool$watched %||% 0))
  if (passed >= seconds_between_checks) {
    pool$watched <- now
    lapply(pool$loaders, watch_loader, min(passed, 4 * seconds_between_checks))
  }
}

watch_loader <- function(loader, passed) {
  # Tools such as strace and cpulimit stop a process again and again. It is frozen only if its
  # processor time has not grown either.
  stopped_at <- time_when_stopped(loader$process)
  is_still <- !is.null(stopped_at) && identical(stopped_at, loader$stopped_at)
  loader$stopped_at <- stopped_at
  loader$frozen_for <- if (is_still) loader$frozen_for + passed else 0
  if (!loader$started) {
    loader$starting_for <- loader$starting_for + passed
  }
}

# The processor time that a stopped process has used; NULL for any other.
time_when_stopped <- function(process) {
  tryCatch(
    if (process$get_status() %in% c("stopped", "tracing_stop") || is_quitting(process)) {
      process$get_cpu_times()
    },
    error = do_nothing,
    warning = do_nothing
  )
}

# Whether R is inside its handler of SIGUSR1 or SIGUSR2, where it quits and can deadlock. A
# signal is blocked while its handler runs, and Linux lists the blocked signals in /proc.
is_quitting <- function(process) {
  is_blocked <- function(pid) {
    mask <- grep("^SigBlk:", readLines(file.path("/proc", pid, "status")), value = TRUE)
    bits <- intToBits(strtoi(substring(mask, nchar(mask) - 6), 16))
    as.logical(bits[c(tools::SIGUSR1, tools::SIGUSR2)])
  }
  Sys.info()[["sysname"]] == "Linux" &&
    sum(is_blocked(process$get_pid()) & !is_blocked(Sys.getpid())) == 1
}

is_frozen <- function(loader) {
  loader$frozen_for >= seconds_until_frozen &&
    identical(time_when_stopped(loader$process), loader$stopped_at)
}

check_loader_started <- function(loader, timeout) {
  if (!loader$started && loader$starting_for > timeout) {
    abort_loader("A loader did not start within `startup_timeout`.", tempdir())
  }
}

describe_lost_loader <- function(loader) {
  if (is_frozen(loader)) {
    return(sprintf("was frozen for %g s, by a signal or a debugger", seconds_until_frozen))
  }
  loader$process$wait(1000)
  paste(c(describe_exit(loader$process), log_tail(loader$process, 10)), collapse = "\n")
}

abort_loader <- function(message, folder, call = NULL, parent = NULL) {
  error <- rlang::error_cnd(error_class("loader"), message = message, call = call, parent = parent)
  check_temporary_folder(folder, call, parent = error)
  stop(error)
}

check_temporary_folder <- function(folder, call = NULL, parent = NULL) {
  if (!has_room(if (dir.exists(folder)) folder else dirname(folder))) {
    cli::cli_abort(
      c(
        "The temporary folder {.file {tempdir()}} is full or read-only, and loaders need it.",
        i = "Free some space there, or start R with {.envvar TMPDIR} set to a folder that has room."
      ),
      class = error_class("temporary_folder"),
      call = call,
      parent = parent
    )
  }
}
