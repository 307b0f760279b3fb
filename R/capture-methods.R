# Adds the user's S3 methods to a capture (see capture-code.R). No code names a method, and the
# object that needs it may not exist yet, so all that the captured code could reach are added.
capture_methods <- function(capture) {
  repeat {
    count <- length(capture$keys)
    records <- as.list(capture$environments)
    homes <- c(global_environments(), Filter(Negate(isNamespace), lapply(records, `[[`, "env")))
    symbols <- code_facts(captured_variables(capture), "symbols")
    needs <- lapply(homes, function(env) need(env, method_names(env, symbols), optional = TRUE))
    first_names <- vapply(needs, function(need) c(need$names, "")[[1]], "")
    capture_needs(capture, needs[order(first_names, method = "radix")])
    if (length(capture$keys) == count) {
      return()
    }
  }
}

# The global environment, and those that the user has attached.
global_environments <- function() {
  lapply(grep("^(package:|tools:|Autoloads$)", search(), invert = TRUE), as.environment)
}

# The functions in `env` whose names begin with that of a generic, and a dot.
method_names <- function(env, symbols) {
  names <- sort(grep(".[.].", names(env), value = TRUE), method = "radix")
  names <- names[is_plain_binding(env, names)]
  Filter(x = names, function(name) {
    prefixes <- substring(name, 1, gregexpr(".", name, fixed = TRUE)[[1]] - 1)
    is.function(env[[name]]) &&
      any(vapply(prefixes[nzchar(prefixes)], is_generic, NA, env, symbols))
  })
}

# A generic that `env` does not see may be one of the code's `symbols`, or that of a loaded package.
is_generic <- function(name, env, symbols) {
  if (name %in% c("Ops", "Math", "Summary", "Complex", "matrixOps")) {
    return(TRUE)
  }
  homes <- c(binding_env(name, env, "function"), lapply(loadedNamespaces(), asNamespace))
  homes <- Filter(function(home) has_binding(name, home, "function"), homes)
  dispatches <- function(home) {
    fn <- if (!bindingIsActive(name, home)) home[[name]]
    is.null(fn) || is.primitive(fn) || any(all.names(body(fn)) %in% dispatching_functions)
  }
  if (length(homes)) any(vapply(homes, dispatches, TRUE)) else name %in% symbols
}

dispatching_functions <- c("UseMethod", ".Internal", "standardGeneric")

# The user's methods that are registered, as by .S3method(). Each is named by the package that has
# its generic, a space, and its own name.
registered_methods <- function() {
  tables <- method_tables()
  methods <- lapply(sort(names(tables), method = "radix"), function(package) {
    table <- tables[[package]]
    names <- sort(names(table), method = "radix")
    names <- names[!rlang::env_binding_are_lazy(table, names)]
    is_users <- function(fn) {
      typeof(fn) == "closure" && identical(topenv(environment(fn), NULL), globalenv())
    }
    methods <- Filter(is_users, mget(names, table))
    rlang::set_names(methods, sprintf("%s %s", package, names(methods)))
  })
  do.call(c, methods)
}

method_tables <- function() {
  packages <- rlang::set_names(loadedNamespaces())
  Filter(length, lapply(packages, function(name) asNamespace(name)$.__S3MethodsTable__.))
}
