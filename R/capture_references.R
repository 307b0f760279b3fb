# Searches one value for a capture (see capture.R). Returns the `needs` of its functions and
# environments, its `classes`, its data.tables in `tables`, and in `unsendable` a description
# of the first part that cannot be sent to a loader.
references_in <- function(x, capture, optional = FALSE) {
  found <- list()
  add <- function(...) found$needs[[length(found$needs) + 1]] <<- need(...)
  visit <- function(x, optional) {
    if (isS4(x) && methods::is(x, "classRepresentation")) {
      return() # An S4 class definition would bring the whole environment that it was made in.
    }
    if (is.object(x)) {
      kinds <- names(unsendable_classes)[inherits(x, unsendable_classes, which = TRUE) > 0]
      if (length(kinds)) {
        found$unsendable <<- found$unsendable %||% if (!optional) kinds[[1]]
        return()
      }
      found$classes <<- union(found$classes, oldClass(x))
      if (inherits(x, "data.table")) found$tables[[length(found$tables) + 1]] <<- x
    }
    others <- attributes(x)
    if (typeof(x) == "environment") {
      add(x, optional = optional)
      lapply(inherited_from(x), add, optional = TRUE)
      return()
    } else if (typeof(x) == "closure" && !is_package_function(x)) {
      add(environment(x), cached_outer_names(x, capture$outer_names), optional)
      # If a function has a class, as the result of ecdf() does, its methods may read any
      # variable in its environment.
      if (is.object(x)) add(environment(x), optional = TRUE)
    } else if (is.call(x) && is.environment(others$.Environment)) {
      # The names in a formula are optional, since they may be columns and not variables.
      add(others$.Environment, all.names(x, unique = TRUE), optional = TRUE)
      others$.Environment <- NULL
    } else if (is.list(x)) {
      for (part in unclass(x)) {
        if (!missing(part)) visit(part, optional)
      }
    }
    for (name in names(others)) {
      if (name != "srcref") visit(others[[name]], optional || name != ".xData")
    }
  }
  visit(x, optional)
  found
}

unsendable_classes <- c(
  "a Python object" = "python.builtin.object",
  "a connection" = "connection",
  "a database connection" = "DBIConnection"
)

# The parents of `env` in which get() might find a variable. By default, an environment's
# parent is the frame of the function that made it, whose variables are unrelated and may be
# large. So the search stops at a parent that holds `env` in a variable, or is still running.
inherited_from <- function(env) {
  parents <- list()
  while (is_users_environment(env)) {
    parent <- parent_of(env)
    if (!is_users_environment(parent) || is_frame_of(parent, env)) {
      break
    }
    parents <- c(parents, parent)
    env <- parent
  }
  parents
}

is_frame_of <- function(parent, env) {
  names <- names(parent)
  is_unread <- rlang::env_binding_are_lazy(parent, names) |
    rlang::env_binding_are_active(parent, names)
  any(vapply(mget(names[!is_unread], parent), identical, TRUE, env)) ||
    any(vapply(sys.frames(), identical, TRUE, parent))
}

# Our own exported functions count too, since a copy of one would bring the package's state.
is_package_function <- function(fn) {
  home <- environment(fn)
  is_exported <- function(name) identical(fn, getExportedValue("kerasfleet", name))
  isNamespace(home) &&
    (exists_in_loader(home) || any(vapply(getNamespaceExports("kerasfleet"), is_exported, TRUE)))
}

# The search is slow, and all objects of an R6 class have the same methods. So it is cached by code.
cached_outer_names <- function(fn, cache) {
  key <- rlang::hash(code_of(fn))
  cache[[key]] <- cache[[key]] %||% outer_names(code_of(fn))
}
