# Packs a function for another R process, with what it refers to and no more.
#
# The function and those that it calls get copies of their environments, which
# hold only the code. All other variables are listed apart, in `data`, so that
# each need be sent only once. `homes` has the copies, by the keys in `data`.
pack_function <- function(fn, call) {
  parcel <- new.env(parent = emptyenv())
  parcel$call <- call
  parcel$homes <- list(global = new.env(parent = emptyenv()))
  parcel$data <- parcel$bindings <- list()
  parcel$attach <- parcel$load <- character()
  fn <- pack_value(fn, parcel)

  # A package may be attached for its methods alone, but these few are slow to load.
  unwanted <- c("kerasfleet", "keras", "keras3", "reticulate", "tensorflow", "tfdatasets")
  attach <- setdiff(.packages(), setdiff(unwanted, parcel$attach))
  structure(
    list(
      fn = fn,
      homes = parcel$homes,
      data = parcel$data,
      attach = rev(attach),
      load = parcel$load
    ),
    bindings = parcel$bindings
  )
}

# Whether a variable has changed since it was packed.
is_outdated <- function(parcel) {
  has_changed <- function(binding) {
    !identical(fingerprint(get0(binding$name, binding$home)), binding$fingerprint)
  }
  any(vapply(attr(parcel, "bindings"), has_changed, TRUE))
}

fingerprint <- function(value) {
  if (is.environment(value) && !is_shared(value)) fields_of(value) else value
}

# Whether another process has this environment too. Our own namespace is copied
# instead, since loading it would load reticulate.
is_shared <- function(env) {
  if (isNamespace(env)) {
    return(environmentName(env) != "kerasfleet")
  }
  identical(env, globalenv()) ||
    identical(env, emptyenv()) ||
    identical(env, baseenv()) ||
    startsWith(environmentName(env), "package:")
}

home_key <- function(env) {
  if (is_shared(env) || environmentName(env) %in% search()) "global" else rlang::obj_address(env)
}

copy_of <- function(env, parcel) {
  if (is_shared(env)) {
    return(env)
  }
  key <- rlang::obj_address(env)
  if (is.null(parcel$homes[[key]])) {
    copy <- new.env(parent = copy_of(parent.env(env), parcel))
    parcel$homes[[key]] <- copy
  }
  parcel$homes[[key]]
}

is_code <- function(x) {
  if (inherits(x, "python.builtin.object") || isS4(x)) {
    return(FALSE)
  }
  rlang::is_closure(x) || (rlang::is_bare_list(x) && any(vapply(x, is_code, TRUE)))
}

pack_value <- function(x, parcel) {
  if (!is_code(x)) {
    return(x)
  }
  if (is.list(x)) {
    x[] <- lapply(x, pack_value, parcel)
    return(x)
  }
  env <- environment(x)
  if (!isNamespace(env) || !is_shared(env)) {
    for (name in globals::findGlobals(x, method = "ordered", dotdotdot = "return")) {
      pack_variable(sub("^[.][.][0-9]+$", "...", name), env, parcel)
    }
    environment(x) <- copy_of(env, parcel)
    # R would not compile a second copy of a function by itself, and loops would crawl.
    x <- compiler::cmpfun(utils::removeSource(x), list(suppressAll = TRUE))
  }
  x
}

pack_variable <- function(name, env, parcel) {
  home <- binding_env(name, env)
  if (is_shared(home) && !identical(home, globalenv())) {
    parcel$attach <- union(parcel$attach, sub("^package:", "", environmentName(home)))
    return(invisible())
  }
  key <- home_key(home)
  copy <- if (key == "global") parcel$homes$global else copy_of(home, parcel)
  if (exists(name, copy, inherits = FALSE) || is_absent(name, home)) {
    return(invisible())
  }
  value <- if (name == "...") eval(quote(list(...)), home) else get(name, home)
  copy[[name]] <- NULL # Marks it as seen, since functions may call each other.
  check_portable(value, name, parcel$call)
  if (name == "...") {
    dots <- do.call(frame_of, pack_value(value, parcel), quote = TRUE, envir = baseenv())
    return(assign("...", dots$..., copy))
  }
  binding <- list(name = name, home = home, fingerprint = fingerprint(value))
  parcel$bindings <- c(parcel$bindings, list(binding))
  if (is_code(value)) {
    copy[[name]] <- pack_value(value, parcel)
  } else {
    parcel$data[[paste(key, name)]] <- list(home = key, name = name, value = value)
    pack_methods(value, parcel)
  }
}

frame_of <- function(...) {
  list(...)
  environment()
}

binding_env <- function(name, env) {
  while (!identical(env, emptyenv()) && !exists(name, env, inherits = FALSE)) {
    env <- parent.env(env)
  }
  env
}

# Whether this is an argument that was not given, and has no default.
is_absent <- function(name, env) {
  if (name == "...") {
    return(eval(quote(...length()), env) == 0)
  }
  rlang::is_missing(mget(name, env)[[1]])
}

# An object needs the methods of its class, and what those of an R6 object refer to.
pack_methods <- function(x, parcel) {
  for (class in oldClass(x)) {
    ours <- names(globalenv())[endsWith(names(globalenv()), paste0(".", class))]
    for (name in Filter(function(name) is.function(globalenv()[[name]]), ours)) {
      pack_variable(name, globalenv(), parcel)
    }
    method <- utils::getS3method("[", class, optional = TRUE)
    if (!is.null(method) && isNamespace(environment(method))) {
      parcel$load <- union(parcel$load, environmentName(environment(method)))
    }
  }
  if (is.environment(x) && !is_shared(x)) {
    lapply(Filter(rlang::is_closure, fields_of(x)), pack_value, parcel)
  }
}

fields_of <- function(env) {
  names <- sort(names(env))
  mget(names[!rlang::env_binding_are_active(env, names)], env)
}

check_portable <- function(x, name, call) {
  what <- unportable_part(x, new.env(parent = emptyenv()))
  if (!is.null(what)) {
    abort_argument(
      c(
        "{.arg fn} refers to {.var {name}}, which holds {what} and cannot be sent to a worker.",
        i = "Make or open it inside {.arg fn}, or use {.code workers = 0}."
      ),
      call
    )
  }
}

unportable_part <- function(x, seen) {
  kinds <- c(
    "a Python object" = "python.builtin.object",
    "a connection" = "connection",
    "a database connection" = "DBIConnection"
  )
  is_kind <- inherits(x, kinds, which = TRUE) > 0
  if (any(is_kind)) {
    return(names(kinds)[is_kind][[1]])
  }
  if (is.environment(x) && !is_shared(x) && is.null(seen[[rlang::obj_address(x)]])) {
    seen[[rlang::obj_address(x)]] <- TRUE
    x <- fields_of(x)
  }
  for (part in if (is.list(x)) unclass(x)) {
    what <- if (!missing(part)) unportable_part(part, seen)
    if (!is.null(what)) {
      return(what)
    }
  }
  NULL
}
