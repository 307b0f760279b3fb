#' Make batches by their number
#'
#' A source whose function makes any batch on request. Unlike a generator, it
#' can be resumed exactly from a checkpoint, divided among machines, and run in
#' several R processes at once.
#'
#' Batches arrive in order. Each is made with a random stream of its own, which
#' follows from the fit's `seed`, the epoch and the index, so the result is the
#' same for any number of `workers`. The session's stream is left as it was.
#'
#' Workers get the variables that `fn` refers to, once each, and attach the
#' session's packages. They cannot be sent Python objects or connections: open
#' those inside `fn`. They may make a batch that is never used, or make it
#' again after a crash, so `fn` should have no side effects.
#'
#' @param fn A function of `i`, from 1 to `n`, and `epoch`, that returns a batch
#'   as `list(x, y)` or `list(x, y, sample_weight)`. If `steps_per_epoch` spreads
#'   one pass over several epochs, `epoch` is the first of them.
#' @param n The number of batches in a pass.
#' @param workers The number of R processes that make batches; this needs the
#'   mirai package. With 0, the session makes them.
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
  call <- sys.call()
  arguments <- if (is.function(fn)) names(formals(fn))
  if (length(arguments) < 2 && !"..." %in% arguments) {
    abort_argument("{.arg fn} must be a function of two arguments, {.arg i} and {.arg epoch}.", call)
  }
  source <- list(
    fn = fn,
    n = as_count(if (!missing(n)) n, call, null_ok = FALSE, arg = "n"),
    workers = as_count(workers, call, min = 0, null_ok = FALSE)
  )
  structure(source, class = "kerasfleet_batch_source")
}

#' @export
print.kerasfleet_batch_source <- function(x, ...) {
  cat(cli::pluralize("<kerasfleet_batch_source> {x$n} batch{?es}, {x$workers} worker{?s}\n"))
  invisible(x)
}

indexed_drawer <- function(source, call) {
  draw <- function(request) {
    seed <- batch_seed(request, source$n, request$index, request$epoch)
    as_core(keeping_random_stream({
      set.seed(seed)
      source$fn(request$index, request$epoch)
    }))
  }
  list(draw = draw, close = function() NULL)
}

# No two batches of a fit share a seed.
batch_seed <- function(request, n, index, epoch) {
  start <- request$seed * 2654435 + 2^30 * (request$name == "validation")
  (start + (epoch - 1) * n + index) %% .Machine$integer.max
}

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
