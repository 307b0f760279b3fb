error_class <- function(kind) {
  kinds <- c(kind, switch(kind, callback = "model", launcher = "trainer"))
  c(paste0("kerasfleet_error_", kinds), "kerasfleet_error")
}

abort_argument <- function(message, ..., call = caller_env(), env = caller_env()) {
  cli::cli_abort(
    message,
    ...,
    class = error_class("argument"),
    call = call,
    .envir = env
  )
}

# Makes an R condition from the core's description of an error.
core_error <- function(error, call = caller_env()) {
  hints <- as.character(error$hints)
  rlang::error_cnd(
    error_class(error$kind),
    message = error$message,
    body = rlang::set_names(hints, rep_len("i", length(hints))),
    parent = as_parent(error$parent),
    call = rlang::error_call(call),
    use_cli_format = FALSE
  )
}

# An R error that has passed through Python, as from a callback, arrives as a Python
# exception. This gives it its own class and fields back.
as_parent <- function(condition) {
  if (!inherits(condition, "python.builtin.BaseException")) {
    return(condition)
  }
  r_class <- condition$r_class
  if (is.null(r_class)) {
    return(condition)
  }
  fields <- reticulate::py_to_r(reticulate::py_get_attr(condition, "__dict__"))
  fields$r_class <- NULL
  fields$message <- fields$message %||% condition$args[[1]]
  structure(fields, class = r_class)
}

generator_error <- function(name, number, parent, call = caller_env()) {
  if (inherits(parent, "kerasfleet_error_variable")) {
    return(parent) # The cause is no batch's, but that a loader lacks a variable.
  }
  rlang::error_cnd(
    error_class("generator"),
    message = sprintf("The %s generator failed at batch %d.", name, number),
    batch = number,
    parent = parent,
    call = rlang::error_call(call)
  )
}

# A notice is a message or a warning for the user, as a list: `what` says which of the two,
# `kind` ends its class, and `once` limits it to one showing in a session.
signal_notice <- function(notice) {
  if (isTRUE(notice$once)) {
    if (notice$kind %in% the$shown_notices) {
      return(invisible())
    }
    the$shown_notices <- c(the$shown_notices, notice$kind)
  }
  class <- paste0("kerasfleet_", notice$what, c(paste0("_", notice$kind), ""))
  signal <- if (notice$what == "warning") rlang::warn else rlang::inform
  signal(trimws(notice$text), class = class)
}

# Evaluates `code` for another process. Returns its `value` or its `error`, and in `conditions`
# its warnings and messages, for signal_again(). Each of those is also given to `note` at once.
keeping_conditions <- function(code, note = NULL) {
  conditions <- list()
  keep <- function(condition) {
    if (inherits(condition, "warning") && getOption("warn") >= 2) {
      return() # R now turns it into an error.
    }
    if (!is.null(note)) {
      note(condition)
    }
    conditions[[length(conditions) + 1]] <<- condition
    tryInvokeRestart(if (inherits(condition, "warning")) "muffleWarning" else "muffleMessage")
  }
  result <- tryCatch(
    withCallingHandlers(list(value = code), warning = keep, message = keep),
    error = function(condition) list(error = condition)
  )
  c(result, list(conditions = conditions))
}

signal_again <- function(conditions) {
  for (condition in conditions) {
    if (inherits(condition, "warning")) warning(condition) else message(condition)
  }
}
