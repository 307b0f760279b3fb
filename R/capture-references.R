# Searches one value for a capture (see capture-code.R). Returns the `needs` of its functions and
# environments, its `strings`, its data.tables in `tables`, the `searches` of its code (see
# search_code()), and in `unsendable` a description of the first part that cannot be sent.
references_in <- function(x, capture, optional = FALSE) {
  found <- new.env(parent = emptyenv())
  note <- function(kind, value) found[[kind]][[length(found[[kind]]) + 1]] <- value
  found$needs <- found$strings <- found$tables <- found$searches <- list()
  add <- function(...) note("needs", need(...))
  visit <- function(x, optional) {
    if (isS4(x) && methods::is(x, "classRepresentation")) {
      return() # An S4 class definition would bring the whole environment that it was made in.
    }
    if (!is.null(kind <- unsendable_kind(x))) {
      found$unsendable <- found$unsendable %||% if (!optional) kind
      return()
    }
    if (inherits(x, "data.table")) {
      note("tables", x)
    }
    others <- attributes(x)
    if (is.character(x)) {
      note("strings", x)
    } else if (typeof(x) == "environment") {
      add(x, optional = optional)
      lapply(inherited_from(x), add, optional = TRUE)
      return()
    } else if (typeof(x) == "closure" && !is_package_function(x)) {
      search <- search_code(x, capture$searches)
      note("searches", search)
      add(environment(x), search$values, optional)
      add(environment(x), search$called, optional, mode = "function")
      # If a function has a class, as the result of ecdf() does, its methods may read any
      # variable in its environment.
      if (is.object(x)) add(environment(x), optional = TRUE)
    } else if (is.call(x) && is.environment(others$.Environment)) {
      # The names in a formula are optional, since they may be columns and not variables.
      add(others$.Environment, all.vars(x), optional = TRUE)
      add(others$.Environment, setdiff(all.names(x), all.vars(x)), TRUE, mode = "function")
      others$.Environment <- NULL
    } else if (is.list(x)) {
      for (part in unclass(x)) {
        if (!missing(part)) visit(part, optional)
      }
    }
    for (name in setdiff(names(others), c("srcref", "class", "names", "row.names", "dim"))) {
      visit(others[[name]], optional || name != ".xData")
    }
  }
  visit(x, optional)
  as.list(found)
}

# What kind of thing `x` is, if it cannot be sent. Otherwise NULL.
unsendable_kind <- function(x) {
  if (is.object(x)) {
    kinds <- names(unsendable_classes)[inherits(x, unsendable_classes, which = TRUE) > 0]
    if (length(kinds)) kinds[[1]]
  } else if (is_keras_class(x)) {
    "a Keras class"
  }
}

unsendable_classes <- c(
  "a Python object" = "python.builtin.object",
  "a connection" = "connection",
  "a database connection" = "DBIConnection"
)

# Whether `x` is a result of Layer(), Loss() or their like: a function around a Python class.
is_keras_class <- function(x) {
  typeof(x) == "closure" &&
    exists("__class__", environment(x), inherits = FALSE) &&
    isNamespace(parent_of(environment(x)))
}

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
  any(vapply(mget(names[is_plain_binding(parent, names)], parent), identical, TRUE, env)) ||
    any(vapply(sys.frames(), identical, TRUE, parent))
}

# Our own exported functions count too, since a copy of one would bring the package's state.
is_package_function <- function(fn) {
  home <- environment(fn)
  is_exported <- function(name) identical(fn, getExportedValue("kerasfleet", name))
  isNamespace(home) &&
    (exists_in_child(home) || any(vapply(getNamespaceExports("kerasfleet"), is_exported, TRUE)))
}

# What a function's code refers to: the outer variables that it uses as `values`, those that are
# only `called`, the `packages` before its `::`, its `strings`, and all its `symbols`.
#
# The search is slow, and all objects of an R6 class have the same methods. So it is cached by code.
search_code <- function(fn, cache) {
  code <- code_of(fn)
  key <- rlang::hash(code)
  if (is.null(cache[[key]])) {
    found <- outer_variables(code)
    values <- unique(c(found$values, found$set))
    cache[[key]] <- list(
      values = as.character(values),
      called = as.character(setdiff(outer_names(found), values)),
      packages = unique(found$packages),
      strings = unique(found$strings),
      symbols = unique(all.names(body(fn)))
    )
  }
  cache[[key]]
}

# One `field` of the searches of all code in these records of variables.
code_facts <- function(variables, field) {
  facts <- lapply(variables, function(variable) lapply(variable$searches, `[[`, field))
  as.character(unique(unlist(facts, use.names = FALSE)))
}
