# Finds the results that fleet_map() has stored in format 1. Those files differ from today's only
# in their names, which hold this hash.
format_1_hash <- function(value) {
  rlang::check_installed(c("codetools", "globals (>= 0.18.0)"), "to find results of format 1.")
  seen <- list()
  is_new <- function(x) {
    on.exit(seen[[length(seen) + 1]] <<- x)
    !any(vapply(seen, rlang::is_reference, TRUE, x))
  }
  used_by <- function(code, env) {
    fn <- rlang::new_function(NULL, code, env)
    names <- lapply(c("ordered", "dfs"), function(method) {
      globals::findGlobals(fn, method = method, dotdotdot = "return")
    })
    names <- c(unlist(names), suppressWarnings(codetools::findGlobals(fn)))
    names <- sort(unique(sub("^[.][.][0-9]+$", "...", names)), method = "radix")
    list(trimws(deparse(code, width.cutoff = 500)), lapply(names, \(n) hash(users_value(n, env))))
  }
  hash <- function(x) {
    content <- if (typeof(x) == "closure") {
      if (is_new(x)) used_by(code_of(x), environment(x))
    } else if (is.primitive(x)) {
      deparse(x) # Format 1 does not say which one made a result, so no file will match.
    } else if (is.environment(x)) {
      if (is_users_environment(x) && is_new(x)) hash(variables_of(x))
    } else if (is.language(x)) {
      used_by(x, environment(x) %||% emptyenv())
    } else if (is.list(x) || isS4(x)) {
      parts <- if (is.list(x)) unname(lapply(unclass(x), hash))
      list(parts, names(attributes(x)), unname(lapply(attributes(x), hash)))
    } else if (is.atomic(x)) {
      x
    }
    value_checksum(content)
  }
  hash(value)
}
