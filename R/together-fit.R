#' Train many small models as one program
#'
#' `fit_together()` trains each setting of a `grid` on each of some `folds`, and returns a data
#' frame with a row for each such fit, or *member*. A small network cannot fill a device, and most
#' of a short fit goes into building and compiling. Here the members whose steps are the same
#' program are compiled once, and trained side by side. `vignette("tuning")` has a worked example.
#'
#' @inheritParams fit_distributed
#' @param build A function that returns a compiled Keras model. It is called with the columns of
#'   `grid` as arguments. A factor's value comes as a string, and a list's as its element.
#' @param x,y,sample_weight Arrays or data frames, or lists of them, as [fit_distributed()] takes.
#' @param grid A data frame with a row for each setting, or `NULL` for one setting. A column named
#'   `epochs` or `batch_size` sets that too, and `build` gets it only if it has such an argument.
#' @param folds A number of folds, into which the rows are dealt at random; a vector with each row's
#'   fold; or resamples from rsample, made of the same rows. With `NULL`, every member trains on all
#'   rows and has no validation data.
#' @param runs How often each setting is trained on each fold. Each run has another seed, and all
#'   have the same folds.
#' @param epochs,batch_size As in [fit_distributed()].
#' @param ... Must be empty.
#' @param shuffle Whether each epoch takes the rows in a new order.
#' @param patience The epochs without a lower `val_loss` after which a member stops. It then has the
#'   weights of its best epoch. `NULL` trains all `epochs`.
#' @param seed A whole number, from which the folds and the seed of each run are drawn. `NULL` draws
#'   it from R's random stream.
#' @param devices The devices, as in [fit_distributed()]. Each takes whole members.
#' @param checkpoint A folder, in which the members are kept; see below.
#' @param verbose 1 shows a progress bar, 2 prints a line now and then, and 0 is silent.
#' @returns A data frame of class `kerasfleet_fits`; see [predict.kerasfleet_fits()]. It has the
#'   grid's columns, and these:
#'
#'   | Column | Has |
#'   |---|---|
#'   | `fold`, `run`, `seed` | Which member this is. Without `folds`, `fold` is `NA`. |
#'   | `status` | `"completed"`, `"stopped"` by `patience`, or `"diverged"` |
#'   | `epoch` | The epoch whose weights the member has |
#'   | `loss`, `val_loss` and so on | That epoch's logs. A name that the grid has too gets `.1`. |
#'   | `.member` | The members, each with its `history` and the rows that it `held_out` |
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' build <- function(rate) {
#'   keras_model_sequential(10) |> layer_dense(1) |> compile(optimizer_sgd(rate), "mse")
#' }
#' x <- scale(mtcars[-1])
#' grid <- data.frame(rate = c(0.01, 0.05))
#' fits <- fit_together(build, x, mtcars$mpg, grid, folds = 4, epochs = 30)
#' summary(fits)
#' predict(fits[fits$rate == 0.05, ], x[1:2, ])
#' @export
fit_together <- function(
  build,
  x,
  y,
  grid = NULL,
  folds = NULL,
  runs = 1,
  epochs = 10,
  batch_size = 32,
  ...,
  shuffle = TRUE,
  sample_weight = NULL,
  patience = NULL,
  seed = NULL,
  devices = NULL,
  checkpoint = NULL,
  control = fleet_control(),
  verbose = getOption("keras.verbose", default = "auto")
) {
  call <- rlang::current_env()
  y <- if (!missing(y)) y
  refuse_unpackable(x, rlang::enexprs(...), control)
  grid <- as_grid(grid, build)
  runs <- as_counts(runs, single = TRUE)
  patience <- as_count(patience, min = 0)
  if (!is.null(patience) && is.null(folds)) {
    abort_argument("{.arg patience} goes by {.field val_loss}, and so needs {.arg folds}.")
  }
  checkpoint <- as_folder(checkpoint)
  seed <- as_seed(seed) %||% stored_seed(checkpoint, sample.int(.Machine$integer.max, 1))
  folds <- as_folds(folds, count_rows(x), seed)
  builds <- expand.grid(row = seq_len(nrow(grid)), run = seq_len(runs), KEEP.OUT.ATTRS = FALSE)
  builds$seed <- with_own_stream(seed, sample.int(1e9, runs, replace = TRUE))[builds$run]
  counts <- list(epochs = epochs, batch_size = batch_size)
  for (name in names(counts)) {
    given <- as_counts(grid[[name]] %||% counts[[name]], single = is.null(grid[[name]]), arg = name)
    builds[[name]] <- rep_len(given, nrow(grid))[builds$row]
  }
  data <- describe_data("training", x, y, sample_weight, NULL, NULL)$core
  data$shuffle <- as_truth(shuffle)

  check_not_forked()
  local_random_streams()
  taken <- grid[!names(grid) %in% setdiff(names(counts), names(formals(build)))]
  model_of <- function(number) {
    row <- builds$row[[number]]
    where <- if (ncol(grid)) sprintf(" for row %d of `grid`", row) else ""
    call_build(build, grid_arguments(taken, row), builds$seed[[number]], where, call)
  }
  failure <- NULL
  later_model_of <- function(number) {
    withCallingHandlers(model_of(number), error = function(error) failure <<- error)
  }
  first <- model_of(1)
  arguments <- common_arguments(list(), first, NULL, verbose, devices, control)
  arguments$data <- data
  arguments$checkpoint <- path_for_core(checkpoint)
  arguments$members <- list(
    build = later_model_of,
    builds = do.call(Map, c(list, builds)),
    folds = lapply(folds$rows, lapply, \(rows) as.array(rows - 1L)),
    patience = patience,
    seed = seed
  )
  note_own_folder(checkpoint)
  keep <- function(report, value) {
    report$members <- new_fits(value, grid, taken, builds, folds, build, x)
    report
  }
  report <- withCallingHandlers(
    drive("together", first, arguments, list(), new_display(arguments$verbose), keep = keep)$report,
    kerasfleet_error = function(error) if (!is.null(failure)) rlang::cnd_signal(failure)
  )
  warn_of_diverged(report$members, "{count} member{?s} diverged: {named}.")
  report$members
}

refuse_unpackable <- function(x, dots, control, call = caller_env()) {
  what <- if ("callbacks" %in% names(dots)) {
    "callbacks"
  } else if (data_kind(x, call = call) != "arrays") {
    "generator or dataset"
  } else if (as_control(control, call = call)$on_nan == "skip") {
    '`on_nan = "skip"`'
  }
  if (!is.null(what)) {
    abort_argument(
      c(
        "{.fn fit_together} takes no {what}.",
        i = "Call {.fn fit_distributed} in {.fn fleet_map} instead."
      ),
      call = call
    )
  }
  check_no_dots(dots, call = call)
}

own_columns <- c("fold", "run", "seed", "status", "epoch", ".member")

as_grid <- function(grid, build, call = caller_env()) {
  if (!rlang::is_closure(build) || is_keras_model(build)) {
    abort_must_be(build, "a function that returns a compiled model", call = call)
  }
  grid <- grid %||% data.frame(row.names = 1L)
  if (!is.data.frame(grid) || !nrow(grid) || anyDuplicated(names(grid))) {
    what <- "a data frame with a row for each setting, as from expand.grid()"
    abort_must_be(grid, what, call = call)
  }
  own <- intersect(names(grid), own_columns)
  if (length(own)) {
    abort_argument(
      "The result has its own column{?s} {.field {own}}, so rename {?that/those} in {.arg grid}.",
      call = call
    )
  }
  unknown <- setdiff(names(grid), c(names(formals(build)), "epochs", "batch_size"))
  if (length(unknown) && !"..." %in% names(formals(build))) {
    abort_argument(
      "{.arg grid} has {.field {unknown}}, but {.arg build} has no such argument{?s}.",
      call = call
    )
  }
  structure(as.list(grid)[names(grid)], class = "data.frame", row.names = seq_len(nrow(grid)))
}

grid_arguments <- function(grid, row) {
  lapply(grid, function(column) {
    value <- if (length(dim(column)) == 2) column[row, ] else column[[row]]
    if (is.factor(value)) as.character(value) else value
  })
}

call_build <- function(build, arguments, seed, where, call) {
  suspendInterrupts(keras3::set_random_seed(seed))
  model <- rlang::try_fetch(do.call("build", arguments, quote = TRUE), error = function(error) {
    abort_network("{.arg build} failed{where}.", parent = error, call = call)
  })
  if (!is_keras_model(model)) {
    text <- "{.arg build} must return a Keras model{where}, not {.obj_type_friendly {model}}."
    abort_network(text, call = call)
  }
  model
}

# Until `frame` ends, seeds may be set without a lasting effect on R's and Python's random numbers.
local_random_streams <- function(frame = parent.frame()) {
  withr::local_preserve_seed(.local_envir = frame)
  keeping_random_stream(keras3::config_floatx()) # This starts Python as keras3 wants it.
  random <- reticulate::import("random", convert = FALSE)
  numpy <- reticulate::import("numpy.random", convert = FALSE)
  states <- list(random$getstate(), numpy$get_state())
  withr::defer(list(random$setstate(states[[1]]), numpy$set_state(states[[2]])), frame)
}

# `drawn` is drawn in any case, so that the script's later random numbers are the same.
stored_seed <- function(checkpoint, drawn) {
  path <- file.path(checkpoint, "members-seed.txt")
  stored <- if (isTRUE(file.exists(path))) strtoi(readLines(path, 1, warn = FALSE), 10)
  c(stats::na.omit(stored), drawn)[[1]]
}

count_rows <- function(x) {
  parts <- if (is_python_sequence(x)) python_items(x) else x
  if (inherits(parts, "python.builtin.dict")) {
    parts <- reticulate::py_to_r(parts)
  }
  if (rlang::is_bare_list(parts) && length(parts)) {
    max(vapply(parts, count_rows, 0))
  } else {
    NROW(parts)
  }
}

# Returns each fold's `name`, and its `rows`: those for training, and those for validation.
as_folds <- function(folds, rows, seed, call = caller_env()) {
  all_rows <- seq_len(rows)
  if (is.null(folds)) {
    return(list(name = NA_integer_, rows = list(list(all_rows, integer()))))
  }
  if (inherits(folds, "rset")) {
    found <- folds_of_resamples(folds, rows, call)
  } else {
    if (is_number(folds) && folds == trunc(folds) && folds >= 2 && folds <= rows) {
      folds <- with_own_stream(seed - 1L, sample(rep_len(seq_len(folds), rows)))
    }
    if (is.atomic(folds) && anyNA(folds)) {
      abort_argument("{.arg folds} is missing for row {which(is.na(folds))[[1]]}.", call = call)
    }
    if (!is.atomic(folds) || length(folds) != rows) {
      what <- "a number from 2 to %1$d, the fold of each of the %1$d rows, or an rsample object"
      abort_must_be(folds, sprintf(what, rows), call = call)
    }
    found <- list(name = sort(unique(unname(c(folds))), method = "radix"))
    held_out <- unname(split(all_rows, match(folds, found$name)))
    found$rows <- lapply(held_out, \(its) list(all_rows[-its], its))
  }
  if (!all(unlist(lapply(found$rows, lengths)))) {
    abort_argument(
      "Each of the {.arg folds} needs rows to train on and rows to hold out.",
      call = call
    )
  }
  found
}

folds_of_resamples <- function(folds, rows, call) {
  rlang::check_installed("rsample", "for these `folds`.", call = call)
  theirs <- nrow(folds$splits[[1]]$data)
  if (theirs != rows) {
    abort_argument("{.arg folds} is made of {theirs} rows, but {.arg x} has {rows}.", call = call)
  }
  list(
    name = do.call(paste, unname(as.list(folds)[grep("^id[0-9]*$", names(folds))])),
    rows = lapply(unname(folds$splits), function(split) {
      list(as.integer(split, data = "analysis"), as.integer(split, data = "assessment"))
    })
  )
}
