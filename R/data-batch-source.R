#' Make batches by their number
#'
#' A source whose function makes any batch on request. Unlike a generator, it
#' can be resumed from a checkpoint at no cost, divided among machines, and run
#' in several R processes at once.
#'
#' Each batch is made with a random stream of its own, which
#' follows from the fit's `seed`, the epoch and the index, so the result is the
#' same for any number of `workers`. The session's stream is left as it was.
#' A fit with a `checkpoint` may ask for a few batches more than once, to tell
#' whether the source is the same.
#'
#' @section Loaders:
#' With `workers`, batches are made by that many R processes, the loaders. In each
#' fit they start from the session's state, as the items of [fleet_map()] do: its
#' working directory, options, environment variables, locale, packages, S3
#' methods and Keras settings. They get copies of the variables that `fn` refers
#' to. Whatever changes is sent again for the next epoch, also if it is inside an
#' environment, a closure or an R6 object. Python objects and connections cannot
#' be sent: make those in `setup`. Warnings and messages are passed on, but not
#' what is printed. `fn` may fork, as `parallel::mclapply()` does.
#'
#' A list is one variable, so keep large data out of a list that a callback changes.
#'
#' | If a loader | Then |
#' |---|---|
#' | computes, or waits for a file | It is left to work, with no time limit. |
#' | dies, or is frozen for 5 seconds | It is replaced, twice at most for one batch. |
#' | is suspended with the whole job | It carries on when the job does. |
#' | gets `SIGUSR1`, `SIGUSR2` or `SIGTERM` | It ends without saving a workspace. |
#' | finds [tempdir()] full | The error or its `parent` is a `kerasfleet_error_temporary_folder`. |
#'
#' A new loader makes the lost batch again, so `fn` should have no side effects.
#'
#' @param fn A function of `i`, from 1 to `n`, and `epoch`, that returns a batch
#'   as `list(x, y)` or `list(x, y, sample_weight)`. If `steps_per_epoch` spreads
#'   one pass over several epochs, `epoch` is the first of them.
#' @param n The number of batches in a pass.
#' @param workers The number of loaders, at most 256. With 0, and on Windows,
#'   the session makes the batches.
#' @param shuffle If `TRUE`, each pass of training visits the batches in a new
#'   order, which follows from the fit's `seed`. Validation, evaluation and
#'   prediction always go from 1 to `n`.
#' @param setup A function without arguments. In a call such as a fit, each
#'   process that makes batches runs it once, before its first batch. It may
#'   return a named list, whose elements `fn` and the functions that it calls then
#'   see as variables. Open a database connection here.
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
batch_source <- function(fn, n, workers = 0, shuffle = FALSE, setup = NULL) {
  arguments <- if (is.function(fn)) names(formals(fn))
  if (length(arguments) < 2 && !"..." %in% arguments) {
    abort_argument(
      "{.arg fn} must be a function of two arguments, {.arg i} and {.arg epoch}."
    )
  }
  source <- list(
    fn = fn,
    n = as_count(if (!missing(n)) n, null_ok = FALSE, arg = "n"),
    workers = as_count(workers, min = 0, null_ok = FALSE),
    shuffle = as_flag(shuffle),
    setup = as_setup(setup)
  )
  if (source$workers > max_loaders) {
    abort_argument("{.arg workers} must be at most {max_loaders}, not {source$workers}.")
  }
  structure(source, class = "kerasfleet_batch_source")
}

max_loaders <- 256

# Windows has no /dev/fd, by which a loader opens its slots; see loader-handle.R.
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

# Returns a function of a request to draw, and of places in that request's pass. It gives all that
# decides the content of the batches there, so that any process makes the same ones from it: their
# `indices` and `seeds`, the `epoch`, and the `kinds` of random numbers. No two batches of a fit
# share a seed.
batch_planner <- function(source) {
  shuffled <- NULL
  function(request, places = request$index) {
    start <- request$seed * 2654435 + 2^30 * (request$name == "validation")
    start <- start + (request$epoch - 1) * source$n
    if (isTRUE(source$shuffle) && request$name == "training") {
      if (!identical(shuffled$start, start)) {
        order <- with_own_stream((start + 2^29) %% .Machine$integer.max, sample.int(source$n))
        shuffled <<- list(start = start, order = order)
      }
      places <- shuffled$order[places]
    }
    seeds <- (start + places) %% .Machine$integer.max
    list(indices = places, seeds = seeds, epoch = request$epoch, kinds = RNGkind())
  }
}

# Makes the batch with that `number` in a plan from batch_planner().
make_batch <- function(fn, plan, number = 1) {
  use_random_kinds(plan$kinds)
  set.seed(plan$seeds[[number]])
  as_core(fn(plan$indices[[number]], plan$epoch))
}

use_random_kinds <- function(kinds) {
  if (!identical(RNGkind(), kinds)) {
    suppressWarnings(do.call(RNGkind, as.list(kinds)))
  }
}

# Evaluates `code` with random numbers that follow from `seed` alone.
with_own_stream <- function(seed, code) {
  keeping_random_stream({
    set.seed(seed, "Mersenne-Twister", sample.kind = "Rejection")
    code
  })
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
