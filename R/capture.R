# Makes a capture: a record of every variable that `fn` refers to, however indirectly, from
# which a loader can build a copy of `fn` under the global name `name`. The processes of
# fleet_map() get their function in the same way. `refuse(name, what)` raises the error for a
# variable that cannot be sent.
#
# Each variable is recorded by itself, and an environment only by its parent and its
# attributes. So a change to one field of an object is a change to that field alone,
# and a variable that has not changed keeps its record from the `previous` capture.
#
# globals::globalsOf() is not enough: it merges variables of the same name, and does not look
# inside lists and environments.
capture_function <- function(fn, name, previous, refuse) {
  capture <- rlang::new_environment(list(
    variables = rlang::new_environment(),
    environments = rlang::new_environment(),
    outer_names = previous$outer_names %||% rlang::new_environment(),
    previous = previous$variables,
    folder = getwd(),
    refuse = refuse
  ))
  root <- placeholder_env("global")
  root[[name]] <- fn
  needs <- list(need(root, name))
  while (length(needs)) {
    needs <- unlist(lapply(needs, capture_need, capture), recursive = FALSE)
  }
  # Loaders attach all that the session has attached, since `fn` may rely on a package's methods
  # without naming it. These few are slow to load, so they are attached only if `fn` uses them.
  slow <- c("kerasfleet", "keras", "keras3", "reticulate", "tensorflow", "tfdatasets")
  capture$attach <- rev(setdiff(.packages(), setdiff(slow, capture$attach)))
  capture$previous <- NULL
  capture
}

# A need is a set of variables that are still to be recorded: the `names` as seen from `env`,
# or with NULL, all that `env` holds. If it is `optional`, a variable that cannot be sent to a
# loader is left out, and is not an error.
need <- function(env, names = NULL, optional = FALSE) {
  list(env = env, names = names, optional = optional)
}

# Records the variables of one need, and returns the needs that their values bring.
capture_need <- function(need, capture) {
  env <- need$env
  more <- capture_environment(env, capture)
  names <- need$names
  if (is.null(names) && is_users_environment(env)) {
    names <- names(env)
    names <- names[!(need$optional & rlang::env_binding_are_lazy(env, names))]
  }
  c(more, unlist(lapply(names, capture_variable, need, capture), recursive = FALSE))
}

capture_environment <- function(env, capture) {
  id <- environment_id(env)
  if (exists_in_loader(env) || id == "global" || !is.null(capture$environments[[id]])) {
    return(NULL)
  }
  parent <- parent_of(env)
  # Holding `env` keeps its address from being used for another.
  capture$environments[[id]] <- list(env = env, parent = parent, attributes = attributes(env))
  more <- c(list(need(parent, character())), method_needs(oldClass(env), capture))
  c(more, references_in(attributes(env), capture, optional = TRUE)$needs)
}

capture_variable <- function(name, need, capture) {
  home <- binding_env(name, need$env)
  if (exists_in_loader(home) && !identical(home, globalenv())) {
    capture$attach <- union(capture$attach, sub("^package:", "", environmentName(home)))
    return(NULL)
  }
  key <- paste(environment_id(home), name)
  if (!is.null(capture$variables[[key]])) {
    return(NULL)
  }
  binding <- if (need$optional) {
    tryCatch(read_binding(name, home), error = do_nothing)
  } else {
    read_binding(name, home)
  }
  if (is.null(binding)) {
    return(NULL)
  }
  variable <- capture$previous[[key]]
  if (!is_current(variable, binding)) {
    variable <- rlang::new_environment(references_in(binding$value, capture))
    variable$binding <- binding
    variable$hash <- hash_tables(variable$tables)
    variable$value <- sendable(binding$value, compile = !is.null(need$names))
  }
  if (!is.null(variable$unsendable)) {
    return(if (!need$optional) capture$refuse(name, variable$unsendable))
  }
  capture$variables[[key]] <- variable
  more <- c(variable$needs, method_needs(variable$classes, capture))
  if (need$optional) lapply(more, replace, "optional", TRUE) else more
}

# Some packages make environments in C whose parent is NULL.
parent_of <- function(env) {
  parent.env(env) %||% emptyenv()
}

binding_env <- function(name, env) {
  while (!identical(env, emptyenv()) && !exists(name, env, inherits = FALSE)) {
    env <- parent_of(env)
  }
  env
}

# Describes the variable `name` in `env`. NULL if it is an argument that was not given, and has
# no default.
read_binding <- function(name, env) {
  active <- bindingIsActive(name, env)
  value <- if (active) {
    list(activeBindingFunction(name, env))
  } else if (name == "...") {
    list(eval(as.call(list(list, quote(...))), env))
  } else {
    mget(name, env)
  }
  if (!rlang::is_missing(value[[1]])) {
    list(home = environment_id(env), name = name, active = active, value = value[[1]])
  }
}

# Whether the earlier record `variable` still matches `binding`. This is cheap, since
# identical() returns at once for the same object in memory, however large.
is_current <- function(variable, binding) {
  identical(variable$binding, binding, num.eq = FALSE) &&
    identical(variable$hash, hash_tables(variable$tables))
}

# A data.table can be changed in place, so only a hash of its content shows a change.
hash_tables <- function(tables) {
  if (length(tables)) rlang::hash(tables)
}

# An object needs the methods of its classes, from the script or from a package.
method_needs <- function(classes, capture) {
  lapply(setdiff(classes, capture$classes), function(class) {
    capture$classes <- c(capture$classes, class)
    method <- utils::getS3method("[", class, optional = TRUE)
    if (!is.null(method) && isNamespace(environment(method))) {
      capture$load <- union(capture$load, environmentName(environment(method)))
    }
    names <- names(globalenv())[endsWith(names(globalenv()), paste0(".", class))]
    need(globalenv(), Filter(function(name) is.function(globalenv()[[name]]), names))
  })
}
