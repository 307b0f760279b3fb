# Carries an item's value from a runner to the session. R cannot serialize Python objects, so
# a Keras model travels as the bytes of its .keras file.

pack_value <- function(x) {
  if (!inherits(x, "python.builtin.object")) {
    return(map_elements(x, pack_value))
  }
  if (any(grepl("keras.*\\.Model$", class(x)))) {
    return(pack_model(x))
  }
  value <- reticulate::py_to_r(if (reticulate::py_has_attr(x, "__array__")) as_numpy(x) else x)
  if (inherits(value, "python.builtin.object")) {
    cli::cli_abort(
      c(
        "{.arg .f} returned a Python object of class {.cls {class(x)[[1]]}}.",
        i = "Only Keras models and arrays can leave its process. Turn it into an R value."
      ),
      class = error_class("argument"),
      call = NULL
    )
  }
  pack_value(value)
}

unpack_value <- function(x) {
  if (inherits(x, "kerasfleet_packed_model")) unpack_model(x) else map_elements(x, unpack_value)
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

as_numpy <- function(x) reticulate::import("numpy", convert = FALSE)$asarray(x)

pack_model <- function(model) {
  path <- withr::local_tempfile(fileext = ".keras")
  suppressWarnings(model$save(path))
  packed <- list(
    bytes = readBin(path, "raw", file.size(path)),
    is_keras_2 = any(grepl("[.]engine[.]training[.]Model$", class(model))),
    losses = core()$r_losses_by_name(model)
  )
  structure(packed, class = "kerasfleet_packed_model")
}

unpack_model <- function(packed) {
  path <- withr::local_tempfile(fileext = ".keras")
  writeBin(packed$bytes, path)
  load <- if (packed$is_keras_2) keras::load_model_tf else keras3::load_model
  rlang::try_fetch(
    load(path, custom_objects = if (length(packed$losses)) packed$losses),
    error = function(condition) {
      cli::cli_abort(
        c(
          "A model that {.arg .f} returned cannot be loaded in this session.",
          i = "If it has a layer or a metric of your own, define and register that here too, with
               {.fn keras3::register_keras_serializable}. Or return {.code get_weights(model)}.",
          i = "This error's {.field bytes} are the model's .keras file."
        ),
        class = error_class("model"),
        bytes = packed$bytes,
        parent = as_parent(condition),
        call = NULL
      )
    }
  )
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
