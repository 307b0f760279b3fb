# An item's outcome as a file, in which it goes from a runner to the session and into a checkpoint.
#
# The file is a series of serialized values: the item's value; a part for each Keras model in it
# (see pack_model()); and a list of the `error` and the `conditions`. Values are written and read
# straight from the file, so that a large one is never in memory twice.
#
# R cannot serialize a model. Wherever one is, its number is written in place of the environment by
# which reticulate refers to it.

write_outcome <- function(outcome, path) {
  tryCatch(write_parts(outcome, path), error = function(condition) {
    message <- "The item's result could not be written to a temporary file."
    outcome$error <- rlang::error_cnd(error_class("process"), message = message, parent = condition)
    outcome$value <- NULL
    write_parts(outcome, path)
  })
}

write_parts <- function(outcome, path) {
  file <- file(path, "wb")
  on.exit(close(file))
  models <- list()
  number_of <- function(x) {
    if (is.environment(x) && is_keras_model(x) && !reticulate::py_is_null_xptr(x)) {
      id <- as.character(reticulate::py_id(x))
      models[[id]] <<- x
      as.character(match(id, names(models)))
    }
  }
  serialize(outcome$value, file, xdr = FALSE, refhook = number_of)
  written <- 0
  while (written < length(models)) {
    written <- written + 1
    serialize(pack_model(models[[written]]), file, xdr = FALSE, refhook = number_of)
  }
  serialize(outcome[names(outcome) != "value"], file, xdr = FALSE)
}

# Returns the `value`, `error` and `conditions`, and the `models`. Each of those is a packed model,
# whose `stand_in` is the empty environment that has taken its place in the value. A stored file
# `has_record` before all this.
read_outcome <- function(path, has_record = FALSE) {
  read <- function() {
    file <- file(path, "rb")
    on.exit(close(file))
    stand_ins <- models <- list()
    stand_in <- function(number) {
      stand_ins[[number]] <<- stand_ins[[number]] %||% new_stand_in(number)
    }
    if (has_record) {
      unserialize(file)
    }
    value <- unserialize(file, stand_in)
    while (inherits(part <- unserialize(file, stand_in), "kerasfleet_packed_model")) {
      part$stand_in <- stand_in(as.character(length(models) + 1))
      models <- c(models, list(part))
    }
    c(list(value = value, models = models), part)
  }
  tryCatch(read(), error = function(condition) {
    message <- "The item's result could not be read in this session."
    list(error = rlang::error_cnd(error_class("process"), message = message, parent = condition))
  })
}

new_stand_in <- function(number) {
  structure(new.env(parent = emptyenv()), kerasfleet_model = as.integer(number))
}

is_keras_model <- function(x) {
  inherits(x, "python.builtin.object") && any(grepl("keras.*\\.Model$", class(x)))
}

# Turns the tensors and Python containers in a value's lists into R's own.
without_tensors <- function(x) {
  if (!inherits(x, "python.builtin.object")) {
    return(map_elements(x, without_tensors))
  }
  if (is_keras_model(x)) {
    return(x)
  }
  if (reticulate::py_has_attr(x, "__array__")) {
    x <- reticulate::import("numpy", convert = FALSE)$asarray(x)
  }
  value <- reticulate::py_to_r(x)
  if (inherits(value, "python.builtin.object")) {
    abort_argument(
      c(
        "{.arg .f} returned a Python object of class {.cls {class(x)[[1]]}}.",
        i = "Only Keras models and arrays can leave its process. Turn it into an R value."
      ),
      call = NULL
    )
  }
  without_tensors(value)
}

# Applies `fn` to the elements of any kind of list, and keeps its attributes.
map_elements <- function(x, fn) {
  if (typeof(x) != "list") {
    return(x)
  }
  elements <- lapply(unclass(x), fn)
  if (identical(unname(elements), unname(lapply(unclass(x), identity)))) {
    return(x)
  }
  attributes(elements) <- attributes(x)
  elements
}

# An error whose Python exceptions, its parents too, are replaced by their messages.
without_python <- function(error) {
  if (inherits(error, "python.builtin.object")) {
    return(simpleError(conditionMessage(error)))
  }
  if (!is.null(error$parent)) {
    error$parent <- without_python(error$parent)
  }
  error
}
