# What one value refers to: the `needs` of its functions and environments, its `classes`,
# its data.tables, and the first part of it that is `unsendable`.
references_in <- function(x, capture, optional = FALSE) {
  found <- list()
  add <- function(...) found$needs[[length(found$needs) + 1]] <<- need(...)
  visit <- function(x, optional) {
    if (isS4(x) && methods::is(x, "classRepresentation")) {
      return() # It holds the whole environment in which the class was defined.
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
      add(environment(x), free_names(x, capture$free_names), optional)
      # Methods read the environment of such a function, as those of ecdf() do.
      if (is.object(x)) add(environment(x), optional = TRUE)
    } else if (is.call(x) && is.environment(others$.Environment)) {
      # A formula's names may be columns, and no variables at all.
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

abort_unsendable <- function(name, what, call) {
  abort_argument(
    c(
      "{.arg fn} refers to {.var {name}}, which holds {what} and cannot be sent to a loader.",
      i = "Make or open it inside {.arg fn}, or use {.code workers = 0}."
    ),
    call
  )
}

# The parents in which get() may find a variable. By default, an environment's parent is
# the frame that made it, so the search ends at one that holds `env` or is still running.
inherited_from <- function(env) {
  parents <- list()
  while (!is_shared(env) && !isNamespace(env)) {
    parent <- parent_of(env)
    if (is_shared(parent) || isNamespace(parent) || is_frame_of(parent, env)) {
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

is_package_function <- function(fn) {
  isNamespace(environment(fn)) && is_shared(environment(fn))
}

# The search is slow, and all objects of an R6 class have the same methods.
free_names <- function(fn, cache) {
  key <- rlang::hash(list(formals(fn), body(fn)))
  if (is.null(cache[[key]])) {
    code <- as.function(c(formals(fn), list(body(fn))), environment(fn))
    names <- globals::findGlobals(code, method = "ordered", dotdotdot = "return")
    cache[[key]] <- sub("^[.][.][0-9]+$", "...", names)
  }
  cache[[key]]
}
