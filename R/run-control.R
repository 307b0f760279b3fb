#' Control how a distributed run behaves
#'
#' The defaults suit most work. All times are in seconds.
#'
#' @param isolation Where the trainer runs. `"process"` is a child process,
#'   which can be killed and replaced. `"session"` is a thread of this session:
#'   it starts at once, but has only the session's devices, and a stall is
#'   reported, not recovered from. `"auto"` takes a process unless a child
#'   could not use the GPUs, or the system is Windows.
#' @param on_interrupt What follows Ctrl-C, once the work is safe. `"signal"`
#'   passes the interrupt on, as `fit()` does, so that a loop or a
#'   script stops; the history is then in `fit_report()$history`. `"return"`
#'   returns the history so far, and your code goes on.
#' @param allow_na Whether missing numbers reach the model, as NaN. Otherwise
#'   they are an error that gives their position.
#' @param prefetch How many batches R may draw ahead of the trainer. `NULL`
#'   takes a tenth of a second's worth, from 4 to 1,024, and more to cover the delay
#'   of a `launcher`.
#' @param step_timeout How long a step may take before the trainer counts as
#'   stalled. `NULL` is ten times the slowest step so far, and at least 30.
#' @param startup_timeout How long the trainer may take to start, and to run
#'   each traced step for the first time.
#' @param max_restarts How often the trainer is restarted with no step gained
#'   in between.
#' @param checkpoint_every The time between checkpoints within an epoch.
#' @param step_reduction On TensorFlow, `"auto"` splits a step over several
#'   devices only where that is proven to give one device's answer, and
#'   otherwise runs it on one. `"mean"` or `"sum"` says that the step treats
#'   each row alone, and combines rows in that way. kerasfleet does not check this:
#'   if your step mixes rows, the weights will be wrong. Compiled losses and metrics may still use
#'   several rows at once. JAX needs no proof.
#' @param remedies Remedies to use from the start, as an earlier fit's
#'   incidents name them: any of `"no_p2p"`, `"no_nccl"`, `"deterministic"`,
#'   `"one_device"`, `"shard"`, `"preallocate"` and `"flash_attention"`. See
#'   "Faults and remedies" below.
#' @param cluster Whether the tasks of a Slurm step, or the workers in
#'   `TF_CONFIG`, train one model together. `FALSE` leaves them independent, as
#'   for a grid search. See `vignette("clusters")`.
#' @param worker_timeout How long a worker of a cluster, or either end of a
#'   `launcher`, may be unreachable before it counts as lost. To arrive, it has
#'   `startup_timeout`.
#' @param resume What a fit does with a checkpoint that is in its folder.
#'   `"auto"` resumes the same fit and refuses another; `"always"` resumes
#'   whatever has the model's shapes; `"never"` starts afresh.
#' @param shard Whether to divide the weights and the optimizer's state among
#'   the devices, for a model that is too large for one. The result is the same.
#'   It needs the JAX backend; on TensorFlow, `TRUE` is an error.
#' @param time_limit How long the call may take. It then ends as after Ctrl-C,
#'   with its work kept, and returns with the status `"stopped"`. `NULL` is no
#'   limit.
#' @param sync_batch_norm Whether batch normalisation uses the statistics of the
#'   whole batch, as on one device. With `FALSE`, each replica on TensorFlow uses
#'   those of its own rows: the replicas wait less for each other, and the
#'   result is not one device's. On JAX the statistics are always the whole
#'   batch's.
#' @param trusted_network Whether a cluster may open its ports, which other
#'   machines or other users of the same machine can reach. They have no
#'   password, and on TensorFlow whoever reaches one can run code as you.
#'   `NULL` is `TRUE` if the environment variable
#'   `KERASFLEET_TRUSTED_NETWORK` is `true`, and otherwise `FALSE`. See
#'   `vignette("clusters")`.
#' @param on_nan What follows a step that leaves the weights or the optimizer's
#'   state not finite, or that halves a loss scale to below `2^-24`.
#'   `"stop"` puts the model and its checkpoint as they were before that step, and
#'   raises an error of class `kerasfleet_error_divergence`, which says where the
#'   first such value arose. With [keras3::callback_terminate_on_nan()], the fit
#'   returns instead. `"skip"` leaves the batch out and goes on, but stops at the
#'   tenth such batch in a row. `"continue"` trains on, as `fit()` does. See
#'   "Values that are not finite" below.
#' @param launcher The way to another machine that is to train: [launcher_ssh()],
#'   [launcher_slurm()], or the words of any command that starts Python there, such as
#'   `c("wsl", "python3")`. `devices` are then that machine's. See `vignette("launcher")`,
#'   and "Launchers" below.
#' @returns A list of class `kerasfleet_control`.
#' @examples
#' fleet_control(step_timeout = 120, remedies = "no_p2p")
#' @export
fleet_control <- function(
  isolation = "auto",
  on_interrupt = "signal",
  allow_na = FALSE,
  prefetch = NULL,
  step_timeout = NULL,
  startup_timeout = 600,
  max_restarts = 5,
  checkpoint_every = 600,
  step_reduction = "auto",
  remedies = character(),
  cluster = TRUE,
  worker_timeout = 60,
  resume = "auto",
  shard = FALSE,
  time_limit = NULL,
  sync_batch_norm = TRUE,
  trusted_network = NULL,
  on_nan = "stop",
  launcher = NULL
) {
  control <- list(
    isolation = as_choice(isolation, c("auto", "process", "session")),
    on_interrupt = as_choice(on_interrupt, c("signal", "return")),
    allow_na = as_flag(allow_na),
    prefetch = as_count(prefetch),
    step_timeout = as_seconds(step_timeout, null_ok = TRUE),
    startup_timeout = as_seconds(startup_timeout),
    max_restarts = as_count(max_restarts, min = 0, null_ok = FALSE),
    checkpoint_every = as_seconds(checkpoint_every),
    step_reduction = as_choice(step_reduction, c("auto", "mean", "sum")),
    remedies = as_remedies(remedies),
    cluster = as_flag(cluster),
    worker_timeout = as_seconds(worker_timeout),
    resume = as_choice(resume, c("auto", "always", "never")),
    shard = as_flag(shard),
    time_limit = as_seconds(time_limit, null_ok = TRUE),
    sync_batch_norm = as_flag(sync_batch_norm),
    trusted_network = if (!is.null(trusted_network)) as_flag(trusted_network),
    on_nan = as_choice(on_nan, c("stop", "skip", "continue")),
    launcher = as_launcher(launcher)
  )
  if (!is.null(launcher) && isolation == "session") {
    abort_argument('A {.arg launcher} cannot be used with {.code isolation = "session"}.')
  }
  structure(control, class = "kerasfleet_control")
}

as_remedies <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  known <- c("restart", "no_p2p", "no_nccl", "deterministic", "one_device", "shard")
  known <- c(known, "preallocate", "flash_attention")
  lapply(unname(x), as_choice, known, arg = arg, call = call)
}

#' @export
print.kerasfleet_control <- function(x, ...) {
  shown <- replace(x, "launcher", list(x$launcher$name %||% x$launcher))
  values <- vapply(shown, function(value) toString(unlist(value) %||% "NULL"), "")
  cat("<kerasfleet_control>", paste(" ", format(names(x)), values), sep = "\n")
  invisible(x)
}
