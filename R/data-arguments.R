# Describes what the user gave as data. Returns a list of `core`, which has the fields of the
# core's class `Data`, and `source`, which is the R generator or batch_source() if there is one.
describe_data <- function(
  name,
  x,
  y,
  sample_weight,
  batch_size,
  steps,
  ...,
  arg = "x",
  call = caller_env()
) {
  if (is.null(x)) {
    abort_argument("{.arg {arg}} must be given.", call = call)
  }
  kind <- data_kind(x, arg = arg, call = call)
  core <- list(kind = kind, steps = steps, batch_size = batch_size)
  if (kind == "arrays") {
    parts <- list(x, y, sample_weight)
    parts <- parts[seq_len(max(which(!vapply(parts, is.null, TRUE))))]
    core$value <- lapply(parts, as_core)
    return(list(core = core))
  }
  if (!is.null(y) || !is.null(sample_weight)) {
    abort_argument(
      c(
        "{.arg y} and {.arg sample_weight} can only be given if {.arg x} is an array.",
        i = "Put them in each batch: {.code list(x, y, sample_weight)}."
      ),
      call = call
    )
  }
  if (kind == "dataset") {
    # A dataset's threads may call R. reticulate can deadlock if the first two such calls
    # come together, so this makes the first one alone.
    suspendInterrupts(core()$call_r_from_a_thread(do_nothing))
    core$inlets <- the$inlets
  }
  if (!kind %in% c("generator", "indexed")) {
    return(list(core = c(core, value = list(x))))
  }
  core$value <- name
  if (kind == "indexed") {
    x <- with_possible_loaders(x)
    core[c("length", "in_loaders", "is_reordered")] <- list(x$n, x$workers > 0, isTRUE(x$shuffle))
  }
  list(core = core, source = x)
}

# Warns if a batch size was given for a dataset. `size` is the value of the argument `arg`.
warn_if_batched <- function(data, size, arg) {
  if (!is.null(size) && isTRUE(data$core$kind %in% c("dataset", "keras dataset"))) {
    text <- sprintf(
      "`%s` has no effect on a dataset, each of whose elements is one batch. %s",
      arg,
      "Leave it out, and batch the dataset itself, with dataset_batch() for example."
    )
    signal_notice(list(what = "warning", kind = "batch_size", text = text))
  }
}

do_nothing <- function(...) NULL

data_kind <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (inherits(x, "python.builtin.object")) {
    return(core()$kind_of_object(x))
  }
  if (inherits(x, "kerasfleet_batch_source")) {
    return("indexed")
  }
  if (is.function(x)) {
    check_generator(x, arg = arg, call = call)
    return("generator")
  }
  "arrays"
}

check_generator <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (!is.function(x)) {
    abort_must_be(x, "a function", arg = arg, call = call)
  }
  if (inherits(x, "coro_generator")) {
    abort_argument(
      c("{.arg {arg}} makes generators.", i = "Call it, and pass the result."),
      call = call
    )
  }
}

describe_validation <- function(data, batch_size, steps, call = caller_env()) {
  parts <- list(data, NULL, NULL)
  if (rlang::is_bare_list(data) || is_python_sequence(data)) {
    data <- if (is.list(data)) data else python_items(data)
    if (!length(data) %in% 1:3) {
      abort_argument(
        "{.arg validation_data} must be {.code list(x, y)} or {.code list(x, y, sample_weight)}.",
        call = call
      )
    }
    place <- match(tolower(rlang::names2(data)), c("x", "y", "sample_weight"))
    place[is.na(place)] <- setdiff(1:3, place)[seq_len(sum(is.na(place)))]
    parts[place] <- data
  }
  describe_data(
    "validation",
    parts[[1]],
    parts[[2]],
    parts[[3]],
    batch_size,
    steps,
    arg = "validation_data",
    call = call
  )
}

as_class_weight <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (is.null(x)) {
    return(NULL)
  }
  weights <- lapply(as.list(from_python(x)), from_python)
  if (!all(grepl("^[0-9]+$", rlang::names2(weights)), vapply(weights, is_number, TRUE))) {
    abort_argument(
      c(
        "{.arg {arg}} must be numbers, named by class from 0.",
        i = 'For example, {.code list("0" = 1, "1" = 5)}.'
      ),
      call = call
    )
  }
  weights
}
