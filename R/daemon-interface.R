#' Give each of mirai's daemons a warm trainer and a GPU
#'
#' tune runs resamples on mirai's daemons, if there are two or more. Each would then
#' take every GPU, and start a trainer for each fit. Call `fleet_daemons()` right after
#' [mirai::daemons()] instead. Each daemon then has GPUs of its own and this session's
#' backend, and works as inside [with_fleet()] until it ends. Its trainer ends with it.
#'
#' The daemons of one machine divide its GPUs, and it is an error if there are too few.
#' On a machine that has none, they all use the CPU. Daemons that connect more than two
#' seconds after the others are not
#' set up. [fleet_map()] needs none of this.
#'
#' mirai takes whoever connects for a daemon, and any user of the machine can reach its
#' default address. So give it a socket in R's temporary folder, which only you can
#' enter, as the example does.
#'
#' @param devices_each The number of GPUs for each daemon.
#' @param .compute The name of a mirai compute profile. `NULL` is the default one.
#' @returns A data frame with each daemon's `host`, `pid` and `gpus`, invisibly.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true") && rlang::is_installed("mirai")
#' mirai::daemons(url = paste0("ipc://", tempfile()))
#' mirai::launch_local(1)
#' print(fleet_daemons())
#' mirai::daemons(0)
#' @export
fleet_daemons <- function(devices_each = 1, .compute = NULL) {
  each <- as_counts(devices_each, single = TRUE)
  rlang::check_installed("mirai (>= 2.5.0)")
  if (!mirai::daemons_set(.compute)) {
    abort_argument(c("There are no daemons.", i = "Call {.fn mirai::daemons} first."))
  }
  backend <- if (reticulate::py_available()) {
    keras3::config_backend()
  } else {
    Sys.getenv("KERAS_BACKEND")
  }
  await_launched_daemons(.compute)
  found <- on_each_daemon("describe_daemon", list(backend, python_wishes("keras3")), .compute)
  column <- function(name, type) vapply(found, `[[`, type, name)
  daemons <- data.frame(host = column("host", ""), pid = column("pid", 0L), gpus = "")
  for (sharers in split(seq_along(found), column("pool", ""))) {
    daemons$gpus[sharers] <- divide_gpus(found[sharers], each)
  }
  on_each_daemon("open_daemon", list(daemons), .compute)
  invisible(daemons)
}

# mirai::launch_local() returns before its daemons have connected, and does not say how many it has
# started. So this waits for the first, and then until no other has come for two seconds.
await_launched_daemons <- function(compute, call = caller_env()) {
  count <- \() mirai::status(compute)$connections
  deadline <- elapsed() + 60
  seen <- 0
  while (elapsed() < deadline) {
    if (count() > seen) {
      seen <- count()
      deadline <- elapsed() + 2
    }
    Sys.sleep(0.05)
  }
  if (!seen) {
    abort_argument("No daemon has connected within a minute.", call = call)
  }
}

# The value of CUDA_VISIBLE_DEVICES for each of some `daemons` that see the same GPUs.
divide_gpus <- function(daemons, each, call = caller_env()) {
  gpus <- daemons[[1]]$gpus
  if (!length(gpus)) {
    return("")
  }
  if (length(daemons) * each > length(gpus)) {
    abort_argument(
      c(
        "{daemons[[1]]$host} has {length(gpus)} GPU{?s}, too few to give {each} to each of
         {length(daemons)} daemon{?s}.",
        i = "Start fewer daemons."
      ),
      call = call
    )
  }
  if (any(vapply(daemons, `[[`, TRUE, "has_python"))) {
    abort_argument(
      c(
        "A daemon has started Python, so its GPUs can no longer be chosen.",
        i = "Call {.fn fleet_daemons} right after {.fn mirai::daemons}."
      ),
      call = call
    )
  }
  shares <- split(gpus[seq_len(length(daemons) * each)], rep(seq_along(daemons), each = each))
  vapply(shares, paste, "", collapse = ",")
}

# Calls one of this package's functions on every daemon, and returns the results.
on_each_daemon <- function(name, arguments, compute, call = caller_env()) {
  code <- rlang::expr(do.call(asNamespace("kerasfleet")[[!!name]], !!arguments))
  tasks <- rlang::inject(mirai::everywhere(!!code, .compute = compute))
  deadline <- elapsed() + seconds_to_start_runner
  while (mirai::unresolved(tasks) && elapsed() < deadline) {
    Sys.sleep(0.02)
  }
  mirai::stop_mirai(tasks)
  results <- tasks[]
  for (failure in Filter(mirai::is_error_value, results)) {
    reason <- if (mirai::is_mirai_error(failure)) conditionMessage(failure)
    rlang::abort(
      c("A daemon could not be set up.", x = reason %||% "It did not answer."),
      class = error_class("process"),
      call = call
    )
  }
  results
}

# Daemons with the same `pool` see the same GPUs. Slurm numbers those of each job from 0.
describe_daemon <- function(backend, wishes) {
  has_python <- reticulate::py_available()
  if (!has_python) {
    if (nzchar(backend)) {
      Sys.setenv(KERAS_BACKEND = backend)
    }
    follow_python_wishes(wishes)
  }
  host <- Sys.info()[["nodename"]]
  scope <- Sys.getenv(c("SLURM_JOB_ID", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"))
  pool <- paste(c(host, scope), collapse = " ")
  list(host = host, pid = Sys.getpid(), pool = pool, gpus = visible_gpus(), has_python = has_python)
}

open_daemon <- function(daemons) {
  gpus <- daemons$gpus[daemons$host == Sys.info()[["nodename"]] & daemons$pid == Sys.getpid()]
  if (any(nzchar(gpus))) {
    Sys.setenv(CUDA_VISIBLE_DEVICES = gpus[[1]])
  }
  local_fleet(globalenv())
}
