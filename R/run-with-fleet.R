#' Keep trainers warm between calls
#'
#' Each call of [fit_distributed()], [evaluate_distributed()] or
#' [predict_distributed()] starts a trainer, which takes about 3 seconds on
#' TensorFlow and 1 on JAX. Inside `with_fleet()`, or after `local_fleet()` in a
#' function, the calls share one trainer, and the loaders of a [batch_source()].
#' All these processes end with the scope, however it ends.
#'
#' The results are those of separate calls, bit for bit: on a GPU, only with the remedy
#' `"deterministic"` of [fleet_control()]. A trainer drops its
#' model after each call, and a loader its variables. A trainer is replaced if
#' it has failed, or if a call has other devices, remedies or environment
#' variables.
#'
#' Models whose steps are the same program, as in a search over folds or learning
#' rates, are compiled once. That is decided from each model's own trace. Up to 32
#' steps are kept so.
#'
#' A kept trainer holds on to the GPU memory that it has used. The trainers of a
#' cluster are not kept. An inner scope uses the outer one's processes.
#'
#' @param code The code to run.
#' @param .local_envir The frame at whose end the processes are ended.
#' @returns `with_fleet()` returns the value of `code`. `local_fleet()` returns
#'   `NULL`, invisibly.
#' @seealso [fleet_map()], to run several fits at once.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' x <- matrix(rnorm(300), 100)
#' y <- rowSums(x)
#'
#' with_fleet(sapply(c(0.01, 0.1), function(rate) {
#'   model <- keras_model_sequential(3) |> layer_dense(1)
#'   model |> compile(optimizer = optimizer_sgd(rate), loss = "mse")
#'   model |> fit_distributed(x, y, epochs = 5, verbose = 0)
#'   evaluate_distributed(model, x, y, verbose = 0)$loss
#' }))
#' @export
with_fleet <- function(code) {
  local_fleet()
  code
}

#' @rdname with_fleet
#' @export
local_fleet <- function(.local_envir = parent.frame()) {
  if (!is.environment(.local_envir)) {
    abort_must_be(.local_envir, "an environment")
  }
  if (is.null(current_fleet())) {
    fleet <- new_fleet()
    withr::defer(close_fleet(fleet), .local_envir)
    the$fleet <- fleet
  }
  invisible()
}

# A fleet has the core's `trainers`, once a run has needed them, the idle `loaders`, and a
# `folder` for the loaders' files.
new_fleet <- function() {
  rlang::new_environment(list(pid = Sys.getpid(), folder = tempfile("fleet"), loaders = list()))
}

# A fork of the session must leave the session's processes alone.
current_fleet <- function() {
  if (identical(the$fleet$pid, Sys.getpid())) the$fleet
}

close_fleet <- function(fleet) {
  if (fleet$pid != Sys.getpid()) {
    return()
  }
  suspendInterrupts({
    the$fleet <- NULL
    lapply(fleet$loaders, end_loader)
    unlink(fleet$folder, recursive = TRUE)
    if (!is.null(fleet$trainers)) fleet$trainers$close()
  })
}

# Adds to a run's arguments what follows from the fleet that it is in. That of a process of
# fleet_map() also has the item's `devices` or `launcher`, and whether the map `is_seeded`.
with_fleet_arguments <- function(arguments) {
  fleet <- current_fleet()
  if (!is.null(fleet)) {
    arguments$fleet <- fleet$trainers <- fleet$trainers %||% core()$Fleet()
    if (is.null(arguments$control$launcher)) {
      arguments$control["launcher"] <- list(fleet$launcher)
      arguments["devices"] <- list(arguments$devices %||% fleet$devices)
    }
    arguments$in_seeded_map <- isTRUE(fleet$is_seeded)
  }
  arguments
}

# A process of fleet_map() notes that its machine is lost, whatever its item does with the `error`.
note_lost_machine <- function(error, launcher) {
  fleet <- current_fleet()
  is_its_own <- !is.null(launcher) && identical(launcher, fleet$launcher)
  if (is_its_own && inherits(error, "kerasfleet_error_launcher")) {
    fleet$lost_machine <- without_python(error)
  }
}

# An idle loader of the fleet, or NULL. One that would now be started differently is ended.
take_idle_loader <- function(fleet) {
  while (length(fleet$loaders)) {
    loader <- fleet$loaders[[1]]
    fleet$loaders <- fleet$loaders[-1]
    if (is_reachable(loader) && identical(loader$setting, loader_setting())) {
      loader$free <- seq_len(orders_per_loader)
      return(loader)
    }
    end_loader(loader)
  }
}

# Ends a loader, unless there is a fleet and the loader has nothing left to do.
hand_back_loader <- function(loader, fleet) {
  is_idle <- !is.null(loader$process) && !length(loader$awaited)
  if (is.null(fleet) || !is_idle || loader$is_spent) {
    return(end_loader(loader))
  }
  fleet$loaders <- c(fleet$loaders, loader)
}

# Counts the `seconds` that a run outside any fleet spent on starting trainers, and gives advice
# once those are most of the time since the first such run `began`.
note_cold_start <- function(began, seconds) {
  starts <- the$cold_starts %||% list(since = began, count = 0, seconds = 0)
  starts$count <- starts$count + 1
  starts$seconds <- starts$seconds + seconds
  the$cold_starts <- starts
  if (starts$count >= 4 && starts$seconds > (elapsed() - starts$since) / 2) {
    text <- sprintf(
      "Starting trainers has taken %.0f s, which is most of the time of the last %d calls. %s",
      starts$seconds,
      starts$count,
      "Calls inside `with_fleet()` share one."
    )
    signal_notice(list(what = "message", kind = "cold_starts", text = text, once = TRUE))
  }
}
