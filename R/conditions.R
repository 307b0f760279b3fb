error_class <- function(kind) {
  kinds <- if (kind == "callback") c("callback", "model") else kind
  c(paste0("kerasfleet_error_", kinds), "kerasfleet_error")
}

abort_argument <- function(message, call, env = parent.frame()) {
  cli::cli_abort(
    message,
    class = error_class("argument"),
    call = call,
    .envir = env
  )
}

# An error that the core has described, as a condition.
core_error <- function(error, call) {
  hints <- as.character(error$hints)
  rlang::error_cnd(
    error_class(error$kind),
    message = error$message,
    body = rlang::set_names(hints, rep_len("i", length(hints))),
    parent = as_parent(error$parent),
    call = call,
    use_cli_format = FALSE
  )
}

# An R error that has passed through Python gets its own class back.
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

generator_error <- function(name, number, parent, call) {
  rlang::error_cnd(
    error_class("generator"),
    message = sprintf("The %s generator failed at batch %d.", name, number),
    batch = number,
    parent = parent,
    call = call
  )
}

signal_notice <- function(notice) {
  if (isTRUE(notice$once)) {
    if (notice$kind %in% the$said_once) {
      return(invisible())
    }
    the$said_once <- c(the$said_once, notice$kind)
  }
  class <- paste0("kerasfleet_", notice$what, c(paste0("_", notice$kind), ""))
  signal <- if (notice$what == "warning") rlang::warn else rlang::inform
  signal(trimws(notice$text), class = class)
}
