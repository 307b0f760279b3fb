#' Make batches by their number
#'
#' A source whose function makes any batch on request. Unlike a generator, it
#' can be resumed from a checkpoint at no cost, divided among machines, and run
#' in several R processes at once.
#'
#' Batches arrive in order. Each is made with a random stream of its own, which
#' follows from the fit's `seed`, the epoch and the index, so the result is the
#' same for any number of `workers`. The session's stream is left as it was.
#' A fit with a `checkpoint` may ask for a few batches more than once, to tell
#' whether the source is the same.
#'
#' @section Loaders:
#' With `workers`, batches are made by that many R processes, the loaders. They
#' have the session's working directory and attached packages, and copies of the
#' variables that `fn` refers to. A variable that changes is sent again for the
#' next epoch, also if it is inside an environment, a closure or an R6 object;
#' the others are sent once. Python objects and connections cannot be sent: open
#' those inside `fn`. Warnings and messages are passed on, but not what is
#' printed. `fn` may fork, as `parallel::mclapply()` does.
#'
#' A loader that dies, or is frozen for 5 seconds (by `SIGSTOP` or a debugger),
#' is replaced, up to twice for each batch, so `fn` should have no side effects.
#' One that computes or waits for a file has no time limit.
#'
#' Loaders need a little room in [tempdir()]. If that is full, the error, or its
#' `parent`, has the class `kerasfleet_error_temporary_folder`.
#'
#' @param fn A function of `i`, from 1 to `n`, and `epoch`, that returns a batch
#'   as `list(x, y)` or `list(x, y, sample_weight)`. If `steps_per_epoch` spreads
#'   one pass over several epochs, `epoch` is the first of them.
#' @param n The number of batches in a pass.
#' @param workers The number of loaders, at most 256. With 0, and on Windows,
#'   the session makes the batches.
#' @returns An object of class `kerasfleet_batch_source`, for the `x` or the
#'   `validation_data` of [fit_distributed()].
#' @examples
#' cars <- as.matrix(mtcars)
#' batches <- batch_source(n = 4, \(i, epoch) {
#'   rows <- cars[(i - 1) * 8 + 1:8, ]
#'   list(rows[, -1] + rnorm(80, sd = 0.1), rows[, 1])
#' })
#' batches
#' @export
batch_source <- function(fn, n, workers = 0) {
  arguments <- if (is.function(fn)) names(formals(fn))
  if (length(arguments) < 2 && !"..." %in% arguments) {
    abort_argument(
      "{.arg fn} must be a function of two arguments, {.arg i} and {.arg epoch}."
    )
  }
  source <- list(
    fn = fn,
    n = as_count(if (!missing(n)) n, null_ok = FALSE, arg = "n"),
    workers = as_count(workers, min = 0, null_ok = FALSE)
  )
  if (source$workers > max_loaders) {
    abort_argument("{.arg workers} must be at most {max_loaders}, not {source$workers}.")
  }
  structure(source, class = "kerasfleet_batch_source")
}

max_loaders <- 256

# On Windows, processx's pipes run in one direction only, and a loader cannot use them.
with_possible_loaders <- function(source) {
  if (source$workers > 0 && is_windows()) {
    text <- "On Windows, the session makes the batches of a batch_source(), whatever its `workers`."
    signal_notice(list(what = "message", kind = "loaders", text = text, once = TRUE))
    source$workers <- 0L
  }
  source
}

#' @export
print.kerasfleet_batch_source <- function(x, ...) {
  cat(cli::pluralize("<kerasfleet_batch_source> {x$n} batch{?es}, {x$workers} loader{?s}\n"))
  invisible(x)
}

# Everything that decides a batch's content, so that any process makes the same batch from it.
# No two batches of a fit share a seed.
batch_spec <- function(request, n) {
  start <- request$seed * 2654435 + 2^30 * (request$name == "validation")
  seed <- (start + (request$epoch - 1) * n + request$index) %% .Machine$integer.max
  list(index = request$index, epoch = request$epoch, seed = seed, kinds = RNGkind())
}

make_batch <- function(fn, spec) {
  if (!identical(RNGkind(), spec$kinds)) {
    suppressWarnings(do.call(RNGkind, as.list(spec$kinds)))
  }
  set.seed(spec$seed)
  as_core(fn(spec$index, spec$epoch))
}

# Evaluates `code`, and then restores the session's random number generator.
keeping_random_stream <- function(code) {
  stream <- globalenv()$.Random.seed
  on.exit(
    if (is.null(stream)) {
      rlang::env_unbind(globalenv(), ".Random.seed")
    } else {
      rlang::env_poke(globalenv(), ".Random.seed", stream)
    }
  )
  code
}
