#' Run a function over folds or settings, several at once
#'
#' `fleet_map()` is [lapply()] for fits. Each item runs in an R process that has
#' devices of its own, and keeps its trainer warm from one item to the next.
#' Inside `.f`, `devices = NULL` means that process's devices.
#' `vignette("tuning")` has worked examples.
#'
#' @section What `.f` can use:
#' Each item starts from the session's state: its working directory, options,
#' environment variables, locale, packages, S3 methods and Keras settings. It gets
#' copies of the variables that the code names. What one item changes reaches
#' neither the next nor the session.
#'
#' Python objects, connections and the results of [keras3::Layer()] cannot be
#' sent. Make those in `.setup` or in `.f`, and define S4 classes there too. A
#' variable that the code reaches without naming it, as by `get()` or
#' `glue()`, must be listed in `.globals`. To read a variable that was not sent is
#' an error of class `kerasfleet_error_variable`, which names it.
#'
#' An item's warnings, messages and printed text are passed on when it ends. The
#' progress bar shows the latest epoch of each running [fit_distributed()].
#'
#' @section What `.f` can return:
#' Any R value. Keras models may be anywhere in it, also in closures, environments
#' and attributes. They come back with their optimizer, with losses, metrics and
#' activations that are R functions, and with classes that `.setup` returns or that
#' are registered. For those classes, the session runs `.setup` too. They keep the
#' names of their columns and levels. A model that cannot be loaded, or that would
#' compute something else with the session's classes, comes back as the raw bytes of
#' its `.keras` file, and one that cannot be saved as the list of its weights, each
#' with a warning of class `kerasfleet_warning_model`.
#'
#' In a list, tensors and NumPy arrays come back as R arrays, and any other Python
#' object is an error.
#'
#' @section Failures:
#' An item's error becomes its result, the other items go on, and a warning of
#' class `kerasfleet_warning_items` names those that failed. If a process dies or
#' is frozen, its item starts again in a new one; the third loss is a
#' `kerasfleet_error_process`. If no item succeeds because a variable was not sent
#' or a process could not be set up, that is the error of the call.
#'
#' After Ctrl-C, running fits get 25 seconds to write their own checkpoints, and
#' each unfinished item's result is a `kerasfleet_error_unfinished`. An
#' interactive session gets the list. In a script the interrupt is passed on, and
#' a handler of `interrupt` finds the list in the condition's `results`. SIGTERM,
#' SIGUSR1 and SIGHUP end the items in the same way. R then exits with 128 plus
#' the signal's number, as it does in a fit.
#'
#' No process outlives the call. A process imports Keras if the session has loaded
#' it or the code uses it, and starts a trainer for its first fit. Together, these
#' take some seconds.
#'
#' @section Stored results:
#' A result in the `checkpoint` folder is used only for the same item in the same
#' place, and only if these are unchanged. A message says which have changed.
#'
#' * The code, the variables and the S3 methods that were sent.
#' * `seed`, `devices_each`, the backend, Keras's settings, the kinds of random
#'   numbers, and the options `contrasts` and `na.action`.
#' * The options and environment variables that a string in the code, in its
#'   variables or in the item names. Of a longer vector, 10,000 strings are looked at.
#' * The files that the item or `.setup` has read or asked about, in R or in Python,
#'   and the entries of the folders that it has listed. A daemon checks its own.
#' * The files that such a string names, and the first 10,000 in a folder that it
#'   names, unless the item was seen to use that folder. That covers what loaders and
#'   libraries in C open by themselves.
#'
#' A file that the item writes before it reads it is an output, and does not count,
#' nor does another item's output that is only named. A message names the
#' packages that have changed version since a result was stored.
#'
#' To read a stored result can run code. So a folder or a file that another user
#' can write to is refused.
#'
#' @section Fits on other machines:
#' With `.launchers`, each launcher gets one process on this machine. The items run here, with
#' your files and packages, and their fits run on all the GPUs that the launcher reaches. A process
#' keeps its link from one item to the next, and gives it up once no item is waiting.
#'
#' If a machine cannot be reached, or its link is lost and cannot be made again within
#' `startup_timeout`, a warning of class `kerasfleet_warning_launcher` says so. Its item starts
#' again on another machine, even if `.f` has caught the error. Once all machines are lost, that
#' error is the result of each unfinished item. A fit that has a `launcher` of its own keeps it.
#'
#' @section Items on other machines:
#' With `.compute`, the items run on daemons that you have started with
#' [mirai::daemons()], over ssh or as Slurm jobs. Each needs this version of
#' kerasfleet, Python, and the packages that the code uses, but no shared disk.
#'
#' mirai takes whoever connects for a daemon, who is then sent items and can answer
#' with code. Neither TLS nor a tunnel to a port prevents that. So the address must be
#' a socket in a folder that only you can enter, as `vignette("tuning")` shows, unless
#' you give `.trusted_network = TRUE`.
#'
#' A daemon runs one item at a time, on all the devices that it sees. It does so in
#' a process of its own, so the daemon is left running and as it was. It gets only
#' those environment variables that the code names, and keeps its own paths and
#' devices. What its item prints, and its progress, come every two seconds. If a
#' daemon is lost, or silent for a minute, its item starts again on
#' another. The call waits up to an hour for its first daemon, and a minute once all
#' are lost. The option `kerasfleet.daemon_wait` sets both, in seconds.
#'
#' @param .x A list or a vector. A data frame goes by columns, as in [lapply()].
#' @param .f A function of one item, or a formula as in [rlang::as_function()].
#' @param ... Further arguments of `.f`.
#' @param devices The devices to share out: a number, or names such as
#'   `c("GPU:0", "GPU:2")`. On a machine with no GPU they are CPU replicas. `NULL`
#'   is every GPU, or else `devices_each` CPU replicas.
#' @param devices_each The devices of one process. So `devices / devices_each`
#'   items run at once, rounded down.
#' @param checkpoint A folder that keeps each result, other than an error. The
#'   same call then runs only the items that have none.
#' @param seed A whole number, from which each item gets its own seed for R and
#'   for Keras. Results then do not depend on `devices`, nor on which process runs
#'   an item, apart from their last digits on a GPU. `NULL` draws that number from the
#'   session's random stream.
#' @param .setup A function without arguments, which each process runs once,
#'   before its first item. It may return a named list, whose elements `.f` and the
#'   functions that it calls then see as variables. Every item starts from the
#'   state that it leaves.
#' @param .globals The names of more variables to send.
#' @param .compute The name of a mirai compute profile, such as `"default"`, whose
#'   daemons are to run the items.
#' @param .logs A folder. Each item's printed text, messages and warnings are
#'   added to a file there as they come, such as `item-3.log`. The printed text is
#'   then not passed on.
#' @param .trusted_network Whether the daemons of `.compute` may be at an address that
#'   other users can reach. `NULL` is `TRUE` if the environment variable
#'   `KERASFLEET_TRUSTED_NETWORK` is `true`, and otherwise `FALSE`.
#' @param .launchers A list of launchers, such as those of [launcher_ssh()], whose machines are
#'   to run the items' fits.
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
  seed = NULL,
  .setup = NULL,
  .globals = NULL,
  .compute = NULL,
  .logs = NULL,
  .trusted_network = NULL,
  .launchers = NULL
) {
  if (!is.null(.x) && !is.list(.x) && !is.atomic(.x)) {
    abort_must_be(.x, "a list or a vector")
  }
  if (!is.function(.f) && !rlang::is_formula(.f, lhs = FALSE)) {
    abort_must_be(.f, "a function")
  }
  seed <- as_seed(seed)
  work <- list(items = as.list(.x), fn = rlang::as_function(.f), arguments = list(...))
  work <- c(work, seeds_of_items(seed, length(work$items)), list(call = rlang::current_call()))
  work["setup"] <- list(as_setup(.setup))
  work$globals <- globals_needs(.globals, environment(work$fn), caller_env())
  devices <- as_devices(devices)
  work$devices_each <- each <- as_count(devices_each, null_ok = FALSE)
  check_device_count(each, arg = "devices_each")
  shares <- as_launchers(.launchers, !is.null(devices) || each > 1 || !is.null(.compute))
  compute <- as_compute(.compute, !is.null(devices) || each > 1)
  check_daemons_address(compute, if (!is.null(.trusted_network)) as_flag(.trusted_network))
  checkpoint <- as_folder(checkpoint)
  logs <- as_folder(.logs)
  shares <- shares %||% if (!is.null(devices)) share_devices(devices, each)
  open_pool <- function(map) {
    if (!is.null(compute)) {
      return(daemon_pool(map, compute))
    }
    local_pool(map, shares %||% share_devices(NULL, each, call = work$call))
  }
  if (is.data.frame(.x)) {
    text <- paste(
      "`.x` is a data frame, so its items are its columns, as in lapply().",
      "For its rows, give `split(x, seq_len(nrow(x)))`."
    )
    signal_notice(list(what = "message", kind = "columns", text = text))
  }
  if (!length(work$items)) {
    return(rlang::set_names(list(), names(work$items)))
  }
  run <- run_map(work, open_pool, checkpoint, logs, on_daemons = !is.null(compute))
  results <- run$results
  names(results) <- names(work$items)
  # At a console, the finished results would be lost with the interrupt.
  is_console <- interactive() || isTRUE(getOption("jupyter.in_kernel"))
  was_interrupted <- run$endings$interrupts > 0
  if (!is.null(run$endings$signal) || (was_interrupted && !is_console)) {
    signalCondition(structure(list(results = results), class = c("interrupt", "condition")))
    rlang::interrupt()
  }
  report_failures(run$ledger, results, was_interrupted, work$call)
  results
}

# The user's `seed`, the `setup_seed` for `.setup`, and the `seeds` of the items.
seeds_of_items <- function(seed, count) {
  first <- seed %||% sample.int(.Machine$integer.max, 1)
  seeds <- with_own_stream(first, sample.int(1e9, count, replace = TRUE))
  list(seed = seed, setup_seed = first, seeds = seeds)
}

# The needs (see capture-code.R) for `.globals`. A name is looked up from `.f`, or else from its
# caller.
globals_needs <- function(names, own, callers, call = caller_env()) {
  if (!is.null(names) && (!is.character(names) || anyNA(names) || !all(nzchar(names)))) {
    abort_must_be(names, "the names of variables", arg = ".globals", call = call)
  }
  lapply(sort(unique(as.character(names)), method = "radix"), function(name) {
    if (exists(name, own %||% globalenv())) {
      return(need(own %||% globalenv(), name))
    }
    if (!exists(name, callers)) {
      abort_argument(
        "{.arg .globals} names {.var {name}}, but there is no such variable.",
        call = call
      )
    }
    need(list2env(mget(name, callers, inherits = TRUE), placeholder_env("global")), name)
  })
}

report_failures <- function(ledger, results, was_interrupted, call) {
  failed <- failed_items(ledger)
  if (!length(failed)) {
    return()
  }
  is_the_calls <- function(error) inherits(error, "kerasfleet_error_variable")
  if (length(failed) == length(results) && !was_interrupted) {
    error <- ledger$fatal %||% Find(is_the_calls, results)
    if (!is.null(error)) {
      error$call <- call
      rlang::cnd_signal(error)
    }
  }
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
