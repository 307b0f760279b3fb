#' Run a function over folds or settings, several at once
#'
#' `fleet_map()` is [lapply()] for fits. Each item runs in an R process that has
#' devices of its own, and keeps its trainer warm from one item to the next.
#' Inside `.f`, `devices = NULL` means that process's devices.
#' `vignette("tuning")` has worked examples.
#'
#' @section What `.f` can use:
#' A process has the session's working directory, environment variables and
#' attached packages. For each item it gets fresh copies of the variables that
#' `.f` refers to. Python objects and connections cannot be sent, so make or load
#' models, and define layers, inside `.f`. Its warnings and messages are passed
#' on when the item has finished, but not what it prints.
#'
#' @section What `.f` can return:
#' Any R value. Keras models may be in it, however deep in lists; they come back
#' with their optimizer, as by [keras3::save_model()] and
#' [keras3::load_model()]. So a layer, loss or metric of your own must be one that
#' `load_model()` can find in this session, or else a loss that is a plain R
#' function. If it is not, return [keras3::get_weights()]. Tensors and NumPy
#' arrays come back as R arrays, and any other Python object is an error.
#'
#' @section Failures:
#' An item's error becomes its result, the other items go on, and a warning of
#' class `kerasfleet_warning_items` names those that failed. If a process dies or
#' is frozen, its item starts again in a new one; the third loss is a
#' `kerasfleet_error_process`.
#'
#' After Ctrl-C, running fits get 10 seconds to write their own checkpoints, and
#' each unfinished item's result is a `kerasfleet_error_unfinished`. An
#' interactive session gets the list. In a script the interrupt is passed on, and
#' a handler of `interrupt` finds the list in the condition's `results`.
#'
#' No process outlives the call. Each one imports Keras and starts a trainer,
#' which together take about 10 seconds.
#'
#' @param .x A list or a vector.
#' @param .f A function of one item, or a formula as in [rlang::as_function()].
#' @param ... Further arguments of `.f`.
#' @param devices The devices to share out: a number, or names such as
#'   `c("GPU:0", "GPU:2")`. On a machine with no GPU they are CPU replicas. `NULL`
#'   is every GPU, or else `devices_each` CPU replicas.
#' @param devices_each The devices of one process. So `devices / devices_each`
#'   items run at once, rounded down.
#' @param checkpoint A folder that keeps each result, other than an error. The
#'   same call then runs only the items that have none. A result is used only for
#'   the same item in the same place, with the same code, variables, `seed`,
#'   `devices_each` and backend. Files that `.f` reads are not compared.
#' @param seed A whole number, from which each item gets its own seed for R and
#'   for Keras. Results then do not depend on `devices`, nor on which process runs
#'   an item. `NULL` draws that number from the session's random stream.
#' @returns A list with the length, order and names of `.x`.
#' @seealso [with_fleet()], to run fits one after another in this session.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' x <- matrix(rnorm(300), 100)
#' y <- rowSums(x)
#'
#' fleet_map(c(slow = 0.01, fast = 0.1), devices = 2, seed = 1, function(rate) {
#'   model <- keras_model_sequential(3) |> layer_dense(1)
#'   model |> compile(optimizer = optimizer_sgd(rate), loss = "mse")
#'   model |> fit_distributed(x, y, epochs = 5)
#'   evaluate_distributed(model, x, y)$loss
#' })
#' @export
fleet_map <- function(
  .x,
  .f,
  ...,
  devices = NULL,
  devices_each = 1,
  checkpoint = NULL,
  seed = NULL
) {
  if (!is.null(.x) && !is.list(.x) && !is.atomic(.x)) {
    abort_must_be(.x, "a list or a vector")
  }
  if (!is.function(.f) && !rlang::is_formula(.f, lhs = FALSE)) {
    abort_must_be(.f, "a function")
  }
  devices <- as_devices(devices)
  devices_each <- as_count(devices_each, null_ok = FALSE)
  check_device_count(devices_each)
  checkpoint <- as_folder(checkpoint)
  seed <- as_seed(seed)
  rlang::check_installed("mirai (>= 2.5.0)", "for `fleet_map()`.")
  shares <- share_devices(devices, devices_each)

  map <- new_map(as.list(.x), rlang::as_function(.f), list(...), seed)
  if (!is.null(checkpoint)) {
    open_map_checkpoint(map, checkpoint, list(seed, devices_each, chosen_backend()))
  }
  interrupted <- run_map(map, shares)
  results <- rlang::set_names(map_results(map), names(.x))
  # At a console, the finished results would be lost with the interrupt.
  if (interrupted && !interactive() && !isTRUE(getOption("jupyter.in_kernel"))) {
    signalCondition(structure(list(results = results), class = c("interrupt", "condition")))
    rlang::interrupt()
  }
  warn_of_failures(results, which(map$failed))
  results
}

# The state of one call. `outcomes` has what run_item() has returned for each item, or NULL.
new_map <- function(items, fn, arguments, seed, call = caller_env()) {
  map <- rlang::new_environment(list(
    items = unname(items),
    fn = fn,
    arguments = arguments,
    seeds = item_seeds(seed, length(items)),
    is_seeded = !is.null(seed),
    outcomes = vector("list", length(items)),
    losses = integer(length(items)),
    call = rlang::error_call(call)
  ))
  map$capture <- capture_item(map, map$items) # Refuses what cannot be sent, before any work.
  map
}

item_seeds <- function(seed, count) {
  seed <- seed %||% sample.int(.Machine$integer.max, 1)
  keeping_random_stream({
    set.seed(seed, "Mersenne-Twister", sample.kind = "Rejection")
    sample.int(1e9, count, replace = TRUE)
  })
}

# A capture (see capture.R) of the call of the user's function for one item.
capture_item <- function(map, item) {
  parts <- list2env(list(.f = map$fn, .x = item, .arguments = map$arguments), parent = baseenv())
  call_it <- rlang::new_function(NULL, quote(do.call(\(...) .f(.x, ...), .arguments, TRUE)), parts)
  capture_function(call_it, ".kerasfleet_item", map$capture, function(name, what) {
    holder <- switch(name, .x = "{.arg .x}", .arguments = "{.arg ...}", "{.var {name}}")
    abort_argument(
      c(
        paste(holder, "holds {what}, which cannot be sent to another process."),
        i = "Make, load or open it inside {.arg .f}."
      ),
      call = map$call
    )
  })
}

# Each item's value or error. Notes in `map$failed` which are errors.
map_results <- function(map) {
  unfinished <- rlang::error_cnd(
    error_class("unfinished"),
    message = "fleet_map() was interrupted before this item had finished."
  )
  outcomes <- lapply(map$outcomes, function(outcome) {
    if (is.null(outcome)) {
      return(list(error = unfinished))
    }
    tryCatch(
      list(value = unpack_value(outcome$value), error = outcome$error),
      error = function(condition) list(error = condition)
    )
  })
  map$failed <- vapply(outcomes, function(outcome) !is.null(outcome$error), TRUE)
  lapply(outcomes, function(outcome) outcome$error %||% outcome$value)
}

warn_of_failures <- function(results, failed) {
  if (length(failed)) {
    cli::cli_warn(
      c(
        "{length(failed)} of {length(results)} item{?s} failed: {failed}.",
        i = "Each has its error as its result.",
        x = "Item {failed[[1]]}: {conditionMessage(results[[failed[[1]]]])}"
      ),
      class = c("kerasfleet_warning_items", "kerasfleet_warning"),
      failed = failed
    )
  }
}
