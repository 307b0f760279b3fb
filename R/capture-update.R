# Says how to bring a child's copy of the captured variables (see capture-code.R) up to date.
#
# serialize() writes an id in place of each captured environment, and the child keeps
# one copy for each id. So two variables that share an environment still do there.

# The changes that turn the capture `old`, which may be NULL, into `new`, serialized for
# apply_update(). NULL if there are none. `always` are the keys of variables to send in any case.
capture_update <- function(old, new, always = NULL) {
  is_new <- function(key) !identical(new$variables[[key]], old$variables[[key]])
  changed <- captured_variables(new, union(Filter(is_new, new$keys), always))
  gone <- lapply(setdiff(old$keys, new$keys), \(key) old$variables[[key]])
  if (!length(changed) && !length(gone) && identical(capture_context(old), capture_context(new))) {
    return(NULL)
  }
  content <- list(
    environments = lapply(as.list(new$environments), function(record) {
      list(parent = env_or_placeholder(record$parent), attributes = record$attributes)
    }),
    guarded = c(list(global = new$global_names), lapply(as.list(new$environments), `[[`, "names")),
    set = lapply(changed, function(variable) {
      c(
        variable$binding[c("home", "name", "active")],
        problem = variable$problem,
        list(
          value = variable$value
        )
      )
    }),
    registers = any(c(".S3method", "registerS3method") %in% code_facts(changed, "symbols")),
    remove = lapply(gone, \(variable) variable$binding[c("home", "name")])
  )
  write_id <- function(x) {
    id <- if (is.environment(x)) environment_id(x)
    if (!is.null(id) && (id %in% fixed_ids || !is.null(new$environments[[id]]))) id
  }
  serialize(content, NULL, xdr = FALSE, refhook = write_id)
}

capture_context <- function(capture) {
  list(capture$global_names, as.list(capture$environments, sorted = TRUE))
}

# Whether a child has its own version of this environment, so that it need not be copied.
# Our own namespace is copied all the same, since loading it would load reticulate.
exists_in_child <- function(env) {
  if (isNamespace(env)) {
    return(environmentName(env) != "kerasfleet")
  }
  identical(env, globalenv()) ||
    identical(env, emptyenv()) ||
    identical(env, baseenv()) ||
    startsWith(environmentName(env), "package:")
}

is_users_environment <- function(env) !exists_in_child(env) && !isNamespace(env)

# The ids of the environments that every child has: its global one, and that of the roots.
fixed_ids <- c("global", "roots")

# The id by which a child knows its copy of `env`. What attach() has put on the search path
# goes into the child's global environment.
environment_id <- function(env) {
  name <- environmentName(env)
  is_global <- identical(env, globalenv()) || (nzchar(name) && name %in% search())
  attr(env, "kerasfleet_id") %||% if (is_global) "global" else rlang::obj_address(env)
}

# An empty environment that is serialized as `id`, and so becomes the child's copy of that id.
placeholder_env <- function(id) {
  structure(new.env(parent = emptyenv()), kerasfleet_id = id)
}

# serialize() writes a namespace by name, without asking its `refhook` for an id. So a
# placeholder takes the place of our own namespace.
env_or_placeholder <- function(env) {
  if (isNamespace(env) && !exists_in_child(env)) placeholder_env(environment_id(env)) else env
}

# Prepares a value's functions to run in a child.
sendable <- function(x, compile) {
  if (rlang::is_bare_list(x) && any(vapply(x, is.recursive, TRUE))) {
    x[] <- lapply(x, sendable, compile)
  } else if (typeof(x) == "closure" && !is.object(x) && !is_package_function(x)) {
    if (compile) {
      # R's just-in-time compiler passes over a second copy of a function, whose loops would
      # then be slow.
      x <- compiler::cmpfun(utils::removeSource(x), list(suppressAll = TRUE))
    }
    if (isNamespace(environment(x))) environment(x) <- env_or_placeholder(environment(x))
  }
  x
}
