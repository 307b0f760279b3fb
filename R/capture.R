# Records the variables that a function refers to, however deeply they are nested.
#
# Each variable is recorded by itself, and an environment only by its parent and its
# attributes. So a change to one field of an object is a change to that field alone,
# and a variable that has not changed keeps its record from the `previous` capture.
#
# globals::globalsOf() does not serve here: it merges variables of the same name, and
# does not look inside lists and environments.
capture_function <- function(fn, name, previous, call) {
  capture <- rlang::new_environment(list(
    variables = rlang::new_environment(),
    environments = rlang::new_environment(),
    free_names = previous$free_names %||% rlang::new_environment(),
    previous = previous$variables,
    folder = getwd(),
    call = call
  ))
  root <- stand_in("global")
  root[[name]] <- fn
  needs <- list(need(root, name))
  while (length(needs)) {
    needs <- unlist(lapply(needs, capture_need, capture), recursive = FALSE)
  }
  # A package may be attached for its methods alone, but these few are slow to load.
  slow <- c("kerasfleet", "keras", "keras3", "reticulate", "tensorflow", "tfdatasets")
  capture$attach <- rev(setdiff(.packages(), setdiff(slow, capture$attach)))
  capture$previous <- NULL
  capture
}

# The `names` that code looks up from `env`, or with NULL, all that `env` holds. If the
# need is `optional`, what cannot be sent is left out and not refused.
need <- function(env, names = NULL, optional = FALSE) {
  list(env = env, names = names, optional = optional)
}

# Returns the further needs.
capture_need <- function(need, capture) {
  env <- need$env
  more <- capture_environment(env, capture)
  names <- need$names
  if (is.null(names) && !is_shared(env) && !isNamespace(env)) {
    names <- names(env)
    names <- names[!(need$optional & rlang::env_binding_are_lazy(env, names))]
  }
  c(more, unlist(lapply(names, capture_variable, need, capture), recursive = FALSE))
}

capture_environment <- function(env, capture) {
  id <- environment_id(env)
  if (is_shared(env) || id == "global" || !is.null(capture$environments[[id]])) {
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
  if (is_shared(home) && !identical(home, globalenv())) {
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
    return(if (!need$optional) abort_unsendable(name, variable$unsendable, capture$call))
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

# NULL for an argument that was not given, and has no default.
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

# identical() takes no time for an object that is still the same one, however large.
is_current <- function(variable, binding) {
  identical(variable$binding, binding, num.eq = FALSE) &&
    identical(variable$hash, hash_tables(variable$tables))
}

# A data.table is changed in place, which only its content shows.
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
