# Checks of the user's arguments. An `as_*()` function returns its argument in the form that
# the core takes, and a `check_*()` function returns nothing. As in rlang, `arg` is the name
# that an error gives the argument, and `call` is the frame whose call the error shows.

abort_must_be <- function(x, what, ..., arg = caller_arg(x), call = caller_env()) {
  came <- if (is.atomic(x) && length(x) == 1) "{.val {x}}" else "{.obj_type_friendly {x}}"
  abort_argument(paste0("{.arg {arg}} must be {what}, not ", came, "."), call = call)
}

is_number <- function(x) {
  is.numeric(x) && length(x) == 1 && !is.na(x)
}

# Like keras3, this drops the fraction of a number such as `nrow(x) / 32`.
as_count <- function(x, ..., min = 1, null_ok = TRUE, arg = caller_arg(x), call = caller_env()) {
  force(arg)
  x <- from_python(x)
  if (is.null(x) && null_ok) {
    return(NULL)
  }
  if (!is_number(x) || x < min || x > .Machine$integer.max) {
    abort_must_be(x, paste("a number of at least", min), arg = arg, call = call)
  }
  as.integer(x)
}

# A fraction between 0 and 1, as from data of less than one full batch, counts as one step.
# To Keras, -1 means all the data.
as_steps <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  steps <- from_python(x)
  if (is_number(steps) && steps == -1) {
    return(NULL)
  }
  as_count(if (is_number(steps) && steps > 0) max(steps, 1) else steps, arg = arg, call = call)
}

# To Keras, 0 means the default.
as_batch_size <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  size <- from_python(x)
  if (!(is_number(size) && size == 0)) as_count(size, arg = arg, call = call)
}

as_seconds <- function(x, ..., null_ok = FALSE, arg = caller_arg(x), call = caller_env()) {
  if (is.null(x) && null_ok) {
    return(NULL)
  }
  if (!is_number(x) || x <= 0) {
    abort_must_be(x, "a positive number of seconds", arg = arg, call = call)
  }
  as.double(x)
}

as_flag <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (!rlang::is_bool(x)) {
    abort_must_be(x, "TRUE or FALSE", arg = arg, call = call)
  }
  x
}

# For a flag that fit() passes to Python unchecked, where NULL and 0 also count as false.
as_truth <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  value <- from_python(x) %||% FALSE
  as_flag(if (is_number(value)) value != 0 else value, arg = arg, call = call)
}

as_choice <- function(x, choices, ..., arg = caller_arg(x), call = caller_env()) {
  if (!rlang::is_string(x)) {
    abort_must_be(x, paste("one of", toString(dQuote(choices, FALSE))), arg = arg, call = call)
  }
  # arg_match0() suggests the nearest choice, but has no way to set the class of its error.
  rlang::try_fetch(
    rlang::arg_match0(x, choices, arg_nm = arg, error_call = call),
    error = function(cnd) {
      class(cnd) <- c(error_class("argument"), class(cnd))
      rlang::cnd_signal(cnd)
    }
  )
}

max_devices <- 64L

as_devices <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (is.character(x) && length(x) && !anyNA(x)) {
    return(as_device_names(x, arg = arg, call = call))
  }
  if (is.null(x)) {
    return(NULL)
  }
  if (!is_number(x) || x < 1 || x != trunc(x)) {
    what <- 'a whole number of devices, or names such as "GPU:0"'
    abort_must_be(x, what, arg = arg, call = call)
  }
  check_device_count(x, arg = arg, call = call)
  as.integer(x)
}

# A list of names such as "GPU:0", from any spelling that TensorFlow takes.
as_device_names <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  parts <- regmatches(x, regexec("(?:^|[/:])(CPU|GPU):([0-9]+)$", x, TRUE, perl = TRUE))
  if (!all(lengths(parts))) {
    abort_argument(
      '{.arg {arg}} has {.val {x[!lengths(parts)][[1]]}}, which is no name like "GPU:0".',
      call = call
    )
  }
  kind <- unique(toupper(vapply(parts, `[[`, "", 2)))
  numbers <- as.numeric(vapply(parts, `[[`, "", 3))
  if (length(kind) > 1 || anyDuplicated(numbers)) {
    abort_argument("{.arg {arg}} must name different GPUs, or else different CPUs.", call = call)
  }
  # To provide "CPU:n", a trainer must make the devices 0 to n, so they all count.
  check_device_count(max(numbers) + 1, arg = arg, call = call)
  as.list(paste0(kind, ":", numbers))
}

check_device_count <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (x > max_devices) {
    abort_argument(
      c(
        "{.arg {arg}} can be at most {max_devices} devices, numbered 0 to {max_devices - 1}.",
        i = 'It counts those of one worker. For more, see {.code vignette("clusters")}.'
      ),
      call = call
    )
  }
}

as_seed <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (!is.null(x) && !rlang::is_scalar_integerish(x, finite = TRUE)) {
    abort_must_be(x, "a whole number", arg = arg, call = call)
  }
  if (!is.null(x)) as.integer(x %% .Machine$integer.max)
}

as_verbose <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  force(arg)
  x <- from_python(x) %||% "auto"
  if (identical(x, "auto")) {
    if (identical(Sys.getenv("TESTTHAT"), "true")) {
      return(0L)
    }
    has_bar <- cli::is_dynamic_tty() && !isTRUE(getOption("knitr.in.progress"))
    return(if (has_bar) 1L else 2L)
  }
  level <- if (is.atomic(x)) suppressWarnings(as.integer(x))
  if (!isTRUE(level %in% 0:2)) {
    abort_must_be(x, '"auto", 0, 1 or 2', arg = arg, call = call)
  }
  level
}

as_folder <- function(x, ..., null_ok = TRUE, arg = caller_arg(x), call = caller_env()) {
  if (is.null(x) && null_ok) {
    return(NULL)
  }
  if (!rlang::is_string(x) || !nzchar(x)) {
    abort_must_be(x, "the path of a folder", arg = arg, call = call)
  }
  native_path(as.character(x))
}

as_setup <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  arguments <- if (is.function(x)) formals(x)
  needed <- setdiff(names(Filter(rlang::is_missing, as.list(arguments))), "...")
  if (!is.null(x) && (!is.function(x) || length(needed))) {
    abort_must_be(x, "a function without arguments", arg = arg, call = call)
  }
  x
}

as_callbacks <- function(callbacks) {
  if (grepl("keras.*[.]CallbackList$", class(callbacks)[[1]])) {
    callbacks <- callbacks$callbacks
  }
  if (is_python_sequence(callbacks)) {
    callbacks <- python_items(callbacks)
  }
  if (is.list(callbacks)) {
    do.call(c, c(list(list()), lapply(unname(callbacks), as_callbacks)))
  } else if (is.null(callbacks)) {
    list()
  } else {
    list(callbacks)
  }
}

check_model <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (!is_keras_model(x)) {
    abort_must_be(x, "a Keras model", arg = arg, call = call)
  }
  if (reticulate::py_is_null_xptr(x)) {
    abort_argument(
      c(
        "{.arg {arg}} is a model of an earlier R session.",
        i = "Keep models with {.fn save_model} and {.fn load_model}."
      ),
      call = call
    )
  }
  check_backend(class(x), call = call)
}

check_backend <- function(classes, call = caller_env()) {
  pattern <- "^keras[.]src[.]backend[.]([a-z]+)[.].*"
  backend <- setdiff(
    sub(pattern, "\\1", grep(pattern, classes, value = TRUE)),
    c("tensorflow", "jax", "common")
  )
  if (length(backend)) {
    cli::cli_abort(
      c(
        "The model was built on the {backend[[1]]} backend, but must be on TensorFlow or JAX.",
        i = 'Restart R, and call {.code keras3::use_backend("jax")} first, for example.'
      ),
      class = error_class("model"),
      call = call
    )
  }
}

# `dots` are the unevaluated `...` of the function whose frame is `call`. Unlike
# rlang::check_dots_empty(), this suggests the argument that a misspelt name is nearest to.
check_no_dots <- function(dots, call = caller_env()) {
  if (!length(dots)) {
    return(invisible())
  }
  name <- rlang::names2(dots)[[1]]
  if (!nzchar(name)) {
    abort_argument("The arguments that follow the data must be named.", call = call)
  }
  known <- names(formals(rlang::frame_fn(call)))
  distances <- utils::adist(name, known)
  abort_argument(
    c(
      "There is no argument {.arg {name}}.",
      i = if (min(distances) <= 3) "Did you mean {.arg {known[which.min(distances)]}}?"
    ),
    call = call
  )
}

as_control <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (!inherits(x, "kerasfleet_control")) {
    abort_must_be(x, "made by fleet_control()", arg = arg, call = call)
  }
  unclass(x)
}

# The arguments that the three *_distributed() functions share.
common_arguments <- function(
  dots,
  object,
  callbacks,
  verbose,
  devices,
  control,
  call = caller_env()
) {
  check_no_dots(dots, call = call)
  check_not_forked(call = call) # First, since even making the model would hang in such a fork.
  arguments <- list(
    control = as_control(control, call = call),
    devices = as_devices(devices, call = call),
    callbacks = as_callbacks(callbacks),
    verbose = as_verbose(verbose, call = call),
    env = environment_for_core(),
    config_folder = path_for_core(tools::R_user_dir("kerasfleet", "config")),
    temporary_folder = path_for_core(tempdir(check = TRUE))
  )
  check_model(object, call = call)
  arguments
}
