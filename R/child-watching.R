# Detects a child (see child-process.R) that is frozen. A child that is merely slow is left alone.

seconds_until_frozen <- 5
seconds_between_checks <- 0.25

# Updates how long a child has been frozen or starting. A long gap between two checks counts for
# little, so that no child is blamed if the session was suspended along with it.
watch_child <- function(child) {
  passed <- min(abs(elapsed() - child$watched_at), 4 * seconds_between_checks)
  if (passed < seconds_between_checks) {
    return()
  }
  child$watched_at <- elapsed()
  # Tools such as strace and cpulimit stop a process again and again. It is frozen only if its
  # processor time has not grown either.
  stopped_at <- time_when_stopped(child$process)
  is_still <- !is.null(stopped_at) && identical(stopped_at, child$stopped_at)
  child$stopped_at <- stopped_at
  child$frozen_for <- if (is_still) child$frozen_for + passed else 0
  if (!child$started) {
    child$starting_for <- child$starting_for + passed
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

is_frozen <- function(child) {
  child$frozen_for >= seconds_until_frozen &&
    identical(time_when_stopped(child$process), child$stopped_at)
}
