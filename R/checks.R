# Each of these returns its argument in the form that the core takes.

abort_must_be <- function(x, what, arg, call) {
  came <- if (is.atomic(x) && length(x) == 1) "{.val {x}}" else "{.obj_type_friendly {x}}"
  abort_argument(paste0("{.arg {arg}} must be {what}, not ", came, "."), call)
}

is_number <- function(x) {
  is.numeric(x) && length(x) == 1 && !is.na(x)
}

# Like keras3, this drops the fraction of a number such as `nrow(x) / 32`.
as_count <- function(x, call, min = 1, null_ok = TRUE, arg = rlang::caller_arg(x)) {
  force(arg)
  x <- from_python(x)
  if (is.null(x) && null_ok) {
    return(NULL)
  }
  if (!is_number(x) || x < min || x > .Machine$integer.max) {
    abort_must_be(x, paste("a number of at least", min), arg, call)
  }
  as.integer(x)
}

# Data of less than one full batch still makes a step. To Keras, -1 means all.
as_steps <- function(x, call, arg = rlang::caller_arg(x)) {
  steps <- from_python(x)
  if (is_number(steps) && steps == -1) {
    return(NULL)
  }
  as_count(if (is_number(steps) && steps > 0) max(steps, 1) else steps, call, arg = arg)
}

# To Keras, 0 means the default.
as_batch_size <- function(x, call, arg = rlang::caller_arg(x)) {
  size <- from_python(x)
  if (!(is_number(size) && size == 0)) as_count(size, call, arg = arg)
}

as_seconds <- function(x, call, null_ok = FALSE, arg = rlang::caller_arg(x)) {
  if (is.null(x) && null_ok) {
    return(NULL)
  }
  if (!is_number(x) || x <= 0) {
    abort_must_be(x, "a positive number of seconds", arg, call)
  }
  as.double(x)
}

as_flag <- function(x, call, arg = rlang::caller_arg(x)) {
  if (!rlang::is_bool(x)) {
    abort_must_be(x, "TRUE or FALSE", arg, call)
  }
  x
}

# A flag that fit() leaves Python to judge, for which NULL and 0 are false.
as_truth <- function(x, call, arg = rlang::caller_arg(x)) {
  value <- from_python(x) %||% FALSE
  as_flag(if (is_number(value)) value != 0 else value, call, arg)
}

as_choice <- function(x, choices, call, arg = rlang::caller_arg(x)) {
  if (!rlang::is_string(x, choices)) {
    abort_must_be(x, paste("one of", toString(dQuote(choices, FALSE))), arg, call)
  }
  x
}

max_devices <- 64L

as_devices <- function(devices, call) {
  if (is.character(devices) && length(devices) && !anyNA(devices)) {
    # To have CPU:n, a trainer makes all the devices before it.
    numbers <- as.numeric(regmatches(devices, regexpr("(?<=:)[0-9]+$", devices, perl = TRUE)))
    check_device_count(max(length(devices), numbers + 1), call)
    return(as.list(unname(devices)))
  }
  if (is.null(devices)) {
    return(NULL)
  }
  if (!is_number(devices) || devices < 1 || devices != trunc(devices)) {
    what <- 'a whole number of devices, or names such as "GPU:0"'
    abort_must_be(devices, what, "devices", call)
  }
  check_device_count(devices, call)
  as.integer(devices)
}

check_device_count <- function(count, call) {
  if (count > max_devices) {
    abort_argument(
      c(
        "{.arg devices} can be at most {max_devices} devices, numbered 0 to {max_devices - 1}.",
        i = 'It counts those of one worker. For more, see {.code vignette("clusters")}.'
      ),
      call
    )
  }
}

as_seed <- function(seed, call) {
  if (!is.null(seed) && !rlang::is_scalar_integerish(seed, finite = TRUE)) {
    abort_must_be(seed, "a whole number", "seed", call)
  }
  if (!is.null(seed)) as.integer(seed %% .Machine$integer.max)
}

as_verbose <- function(verbose, call) {
  verbose <- from_python(verbose) %||% "auto"
  if (identical(verbose, "auto")) {
    if (identical(Sys.getenv("TESTTHAT"), "true")) {
      return(0L)
    }
    has_bar <- cli::is_dynamic_tty() && !isTRUE(getOption("knitr.in.progress"))
    return(if (has_bar) 1L else 2L)
  }
  level <- if (is.atomic(verbose)) suppressWarnings(as.integer(verbose))
  if (!isTRUE(level %in% 0:2)) {
    abort_must_be(verbose, '"auto", 0, 1 or 2', "verbose", call)
  }
  level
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

check_model <- function(object, call) {
  classes <- if (inherits(object, "python.builtin.object")) class(object)
  if (!any(grepl("keras.*\\.Model$", classes))) {
    abort_must_be(object, "a Keras model", "object", call)
  }
  if (reticulate::py_is_null_xptr(object)) {
    abort_argument(
      c(
        "{.arg object} is a model of an earlier R session.",
        i = "Keep models with {.fn save_model} and {.fn load_model}."
      ),
      call
    )
  }
  check_backend(classes, call)
}

# Here rather than in the core, which cannot be imported without TensorFlow.
check_backend <- function(classes, call) {
  pattern <- "^keras[.]src[.]backend[.]([a-z]+)[.].*"
  backend <- setdiff(
    sub(pattern, "\\1", grep(pattern, classes, value = TRUE)),
    c("tensorflow", "common")
  )
  if (length(backend)) {
    cli::cli_abort(
      c(
        "The model was built on the {backend[[1]]} backend, and kerasfleet needs TensorFlow.",
        i = 'Restart R, and call {.code keras3::use_backend("tensorflow")} first.'
      ),
      class = error_class("model"),
      call = call
    )
  }
}

check_no_dots <- function(names, known, call) {
  if (!length(names)) {
    return(invisible())
  }
  name <- names[[1]]
  if (!nzchar(name)) {
    abort_argument("The arguments that follow the data must be named.", call)
  }
  distances <- utils::adist(name, known)
  abort_argument(
    c(
      "There is no argument {.arg {name}}.",
      i = if (min(distances) <= 3) "Did you mean {.arg {known[which.min(distances)]}}?"
    ),
    call
  )
}

# The arguments that the three *_distributed() functions share.
common_arguments <- function(fn, dots, object, callbacks, verbose, devices, control, call) {
  check_no_dots(rlang::names2(dots), names(formals(fn)), call)
  if (!inherits(control, "kerasfleet_control")) {
    abort_must_be(control, "made by fleet_control()", "control", call)
  }
  arguments <- list(
    control = unclass(control)[names(control) != "on_interrupt"],
    devices = as_devices(devices, call),
    callbacks = as_callbacks(callbacks),
    verbose = as_verbose(verbose, call),
    env = as.list(Sys.getenv()),
    config_folder = tools::R_user_dir("kerasfleet", "config")
  )
  check_model(object, call)
  arguments
}
