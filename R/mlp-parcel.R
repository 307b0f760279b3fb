# Lets the user's `model` function travel, into a stored fit and to tune's workers.
#
# A parcel is the bytes of a function and of all that it uses. Python objects cannot travel, and are
# left to the global variables of the session that opens the parcel.
# `instead(value)` is what the parcel holds for any other variable.
as_parcel <- function(fn, instead = identity) {
  if (is.raw(fn)) {
    return(fn)
  }
  keep <- \(values) lapply(Filter(\(its) !inherits(its, "python.builtin.object"), values), instead)
  serialize(trimmed(fn, keep), NULL)
}

# tune sends an engine's arguments as code, with their environments but without global variables. So
# the code for `model` gets an environment of its own, which has a place for a parcel.
with_place_for_parcel <- function(object) {
  model <- if (identical(object$engine, "kerasfleet")) object$eng_args[["model"]]
  code <- if (rlang::is_quosure(model)) rlang::quo_get_expr(model)
  if (!is.null(code) && !rlang::is_call(code, "tune") && !is_sent(model)) {
    env <- rlang::quo_get_env(model)
    place <- rlang::env(if (identical(env, emptyenv())) baseenv() else env, .parcel = NULL)
    object$eng_args$model <- rlang::new_quosure(rlang::call2(sender, code), place)
  }
  object
}

sender <- call(":::", quote(kerasfleet), quote(sent))

is_sent <- function(model) {
  rlang::is_quosure(model) &&
    rlang::quo_is_call(model) &&
    identical(rlang::quo_get_expr(model)[[1]], sender)
}

#' @rawNamespace S3method(parsnip::set_engine, mlp)
set_engine.mlp <- function(object, engine, ...) with_place_for_parcel(NextMethod())

#' @rawNamespace S3method(parsnip::set_args, mlp)
set_args.mlp <- function(object, ...) with_place_for_parcel(NextMethod())

# tune asks what its workers require just before it sends their work, so the parcel is made now.
#' @exportS3Method generics::required_pkgs
required_pkgs.mlp <- function(x, ...) {
  model <- if (identical(x$engine, "kerasfleet")) x$eng_args[["model"]]
  if (is_sent(model)) {
    fn <- tryCatch(rlang::eval_tidy(model), error = do_nothing) # The fit will report it.
    place <- rlang::quo_get_env(model)
    place$.parcel <- if (rlang::is_closure(fn) && !is_keras_model(fn)) {
      list(bytes = as_parcel(fn), process = process_name())
    }
  }
  NextMethod()
}

# `model`, or in another process the function in its parcel, unless that process defines it anew.
sent <- function(model) {
  parcel <- get0(".parcel", parent.frame())
  code <- substitute(model)
  is_defined <- is.symbol(code) &&
    identical(binding_env(as.character(code), parent.frame()), globalenv())
  if (is.null(parcel) || parcel$process == process_name() || is_defined) {
    return(model)
  }
  unserialize(parcel$bytes)
}

process_name <- function() paste(Sys.info()[["nodename"]], Sys.getpid())
