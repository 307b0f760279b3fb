# Lets the user's `model` function travel, into a stored fit and to tune's workers.
#
# A parcel is the bytes of a function and of all that it uses. Python objects cannot travel, and are
# left to the global variables of the session that opens the parcel.
as_parcel <- function(fn) {
  if (is.raw(fn)) {
    return(fn)
  }
  attr(fn, "kerasfleet_parcel") <- NULL
  serialize(trimmed(fn, \(value) !inherits(value, "python.builtin.object")), NULL)
}

process_name <- function() paste(Sys.info()[["nodename"]], Sys.getpid())

# `model`, with a parcel of it that another process will use in its place.
with_parcel <- function(model) {
  if (
    rlang::is_closure(model) && !is_keras_model(model) && is.null(attr(model, "kerasfleet_parcel"))
  ) {
    attr(model, "kerasfleet_parcel") <- list(bytes = as_parcel(model), process = process_name())
  }
  model
}

# tune evaluates an engine's arguments in the session, and sends their values alone.
#' @rawNamespace S3method(parsnip::set_engine, mlp)
set_engine.mlp <- function(object, engine, ...) {
  object <- NextMethod()
  if (identical(object$engine, "kerasfleet") && !is.null(model <- object$eng_args[["model"]])) {
    code <- rlang::quo_get_expr(model)
    if (!is.null(code) && !rlang::is_call(code, "tune")) {
      wrapper <- call(":::", quote(kerasfleet), quote(with_parcel))
      object$eng_args$model <- rlang::quo_set_expr(model, rlang::call2(wrapper, code))
    }
  }
  object
}
