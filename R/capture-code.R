# A capture is a record of some values, its roots, and of every variable that their code refers to,
# however indirectly. From it a child, which is a loader or a runner, builds copies (see
# child-variables.R).
#
# Each variable is recorded by itself, and an environment only by its parent, its attributes and
# its names. So a change to one field of an object is a change to that field alone, and a variable
# that has not changed keeps its record from the `previous` capture.
#
# globals::globalsOf() is not enough: it merges variables of the same name, and does not look
# inside lists and environments.
new_capture <- function(previous = NULL) {
  rlang::new_environment(list(
    variables = rlang::new_environment(),
    keys = character(), # of the variables, in the order in which they were found
    environments = rlang::new_environment(),
    searches = previous$searches %||% rlang::new_environment(),
    previous = previous$variables
  ))
}

# A capture to which more can be added without changing `capture`.
copy_capture <- function(capture) {
  copy <- rlang::env_clone(capture)
  copy$variables <- rlang::env_clone(capture$variables)
  copy$environments <- rlang::env_clone(capture$environments)
  copy
}

# Adds the named values as variables of the child's environment with the id `home`.
capture_values <- function(capture, values, home = "roots", optional = FALSE) {
  env <- list2env(values, placeholder_env(home))
  capture_needs(capture, list(need(env, names(values), optional)))
}

capture_needs <- function(capture, needs) {
  while (length(needs)) {
    needs <- unlist(lapply(needs, capture_need, capture), recursive = FALSE)
  }
}

captured_variables <- function(capture, keys = capture$keys) {
  mget(keys, capture$variables)
}

# A need is a set of variables that are still to be recorded: the `names` as seen from `env`, or
# with NULL, all that `env` holds. If it is `optional`, a variable that cannot be read is left out.
# A `mode` of "function" passes over other variables, as R does for a name that is called.
need <- function(env, names = NULL, optional = FALSE, mode = "any") {
  list(env = env, names = names, optional = optional, mode = mode)
}

# Records the variables of one need, and returns the needs that their values bring.
capture_need <- function(need, capture) {
  env <- need$env
  more <- capture_environment(env, capture)
  names <- need$names
  if (is.null(names) && is_users_environment(env)) {
    names <- sort(names(env), method = "radix")
    names <- names[!(need$optional & rlang::env_binding_are_lazy(env, names))]
  }
  c(more, unlist(lapply(names, capture_variable, need, capture), recursive = FALSE))
}

capture_environment <- function(env, capture) {
  id <- environment_id(env)
  if (exists_in_child(env) || id %in% fixed_ids || !is.null(capture$environments[[id]])) {
    return(NULL)
  }
  parent <- parent_of(env)
  # Holding `env` keeps its address from being used for another.
  capture$environments[[id]] <- list(
    env = env,
    parent = parent,
    attributes = attributes(env),
    names = if (!isNamespace(env)) names_to_guard(env)
  )
  more <- list(need(parent, character()))
  c(more, references_in(attributes(env), capture, optional = TRUE)$needs)
}

capture_variable <- function(name, need, capture) {
  home <- binding_env(name, need$env, need$mode)
  if (exists_in_child(home) && !identical(home, globalenv())) {
    if (!identical(home, baseenv()) && !identical(home, emptyenv()) && !isBaseNamespace(home)) {
      capture$from_packages[name] <- sub("^package:", "", environmentName(home))
    }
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
    variable <- new_variable(binding, need, capture)
  }
  capture$variables[[key]] <- variable
  capture$keys[[length(capture$keys) + 1]] <- key
  # The fields of an object are known to the user by the variable that holds the object.
  owner <- (if (is.null(need$names)) need$owner) %||% name
  lapply(variable$needs, function(more) {
    more$optional <- more$optional || need$optional
    more$owner <- owner
    more
  })
}

# A variable that cannot be sent has only a `problem`, which is an error if the child reads it.
new_variable <- function(binding, need, capture) {
  found <- references_in(binding$value, capture)
  if (binding$active && inherits(binding$value, "kerasfleet_guard")) {
    return(list(binding = binding, problem = attr(binding$value, "problem")))
  }
  if (!is.null(found$unsendable)) {
    owner <- if (is.null(need$names)) need$owner
    problem <- sprintf(
      "`%s` holds %s%s, which cannot be sent to another process.",
      owner %||% binding$name,
      found$unsendable,
      if (is.null(owner)) "" else sprintf(" in its field `%s`", binding$name)
    )
    return(list(binding = binding, unsendable = found$unsendable, problem = problem))
  }
  found$binding <- binding
  found$hash <- hash_tables(found$tables)
  found["value"] <- list(sendable(binding$value, !is.null(need$names) && !need$optional))
  rlang::new_environment(found)
}

# The variables of `env` whose use in a child is to be an error, unless they are sent. R passes over
# a variable that is no function when it looks for a package's function of the same name. It would
# not pass over the guard of such a variable, so that gets none.
names_to_guard <- function(env) {
  names <- names(env)
  names <- names[!startsWith(names, ".")]
  packages <- parent_of(globalenv())
  masking <- names[vapply(names, exists, TRUE, packages, mode = "function")]
  masking <- masking[is_plain_binding(env, masking)]
  setdiff(names, masking[!vapply(mget(masking, env), is.function, TRUE)])
}

# Whether each variable can be read without running any code.
is_plain_binding <- function(env, names) {
  !rlang::env_binding_are_lazy(env, names) & !rlang::env_binding_are_active(env, names)
}

# Some packages make environments in C whose parent is NULL.
parent_of <- function(env) {
  parent.env(env) %||% emptyenv()
}

binding_env <- function(name, env, mode = "any") {
  while (!identical(env, emptyenv()) && !has_binding(name, env, mode)) {
    env <- parent_of(env)
  }
  env
}

has_binding <- function(name, env, mode) {
  exists(name, env, inherits = FALSE) &&
    (mode == "any" ||
      bindingIsActive(name, env) ||
      exists(name, env, mode = mode, inherits = FALSE))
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
