# A text for each R function in a model's loss. A checkpoint keeps these, to tell whether a
# later fit has the same loss.
loss_code <- function(object) {
  lapply(core()$r_functions_in_loss(object), function(fn) {
    paste(describe_code(fn), collapse = "\n")
  })
}

# A function's code without comments or layout, followed by the user's functions and plain
# values that it refers to. Those are needed to tell apart two losses that one function factory
# has made. The result is the same in every session.
describe_code <- function(value, depth = 0) {
  if (depth > 5 || inherits(value, "python.builtin.object")) {
    return(NULL)
  }
  if (is.function(value) && !is.primitive(value)) {
    code <- call("function", formals(value), body(value))
    used <- lapply(outer_names(code), users_value, environment(value))
    return(c(trimws(deparse(code, width.cutoff = 500)), describe_code(used, depth)))
  }
  if (is.list(value)) {
    return(unlist(lapply(unclass(value), describe_code, depth + 1), use.names = FALSE))
  }
  if (is.atomic(value) && length(value)) {
    # A large value is represented by evenly spaced elements.
    places <- round(seq(1, length(value), length.out = min(length(value), 10000)))
    c(length(value), as.character(.subset(value, places)))
  }
}

# The names that `code` reads and never binds or assigns. `a$b` gives `c("a", "b")`, so that a
# change to another field of `a` does not count.
outer_names <- function(code) {
  found <- new.env(parent = emptyenv())
  walk <- function(code) {
    if (is.symbol(code)) {
      found$read <- c(found$read, as.character(code))
    } else if (rlang::is_call(code, "$") && is.symbol(code[[2]]) && is.symbol(code[[3]])) {
      found$fields <- c(found$fields, list(c(as.character(code[[2]]), as.character(code[[3]]))))
    } else if (rlang::is_call(code, c("$", "@"))) {
      walk(code[[2]])
    } else if (!rlang::is_call(code, c("::", ":::")) && (is.call(code) || is.pairlist(code))) {
      found$bound <- c(found$bound, bound_by(code))
      lapply(as.list(code), walk)
    }
  }
  walk(code)
  Filter(function(path) !path[[1]] %in% c("", found$bound), unique(c(found$read, found$fields)))
}

bound_by <- function(code) {
  if (rlang::is_call(code, "function")) {
    return(names(code[[2]]))
  }
  if (rlang::is_call(code, c("<-", "=", "<<-", "for"))) {
    utils::head(all.vars(code[[2]]), 1)
  } else if (rlang::is_call(code, "%<-%")) {
    all.vars(code[[2]])
  }
}

# The value at a `path` from outer_names(), or NULL if it belongs to a package.
users_value <- function(path, env) {
  while (!isNamespace(env) && !identical(env, baseenv()) && !identical(env, emptyenv())) {
    if (exists(path[[1]], env, inherits = FALSE)) {
      value <- tryCatch(get(path[[1]], env), error = function(error) NULL)
      return(
        if (length(path) == 1) {
          value
        } else if (is.list(value)) {
          value[[path[[2]]]]
        }
      )
    }
    env <- if (identical(env, globalenv())) emptyenv() else parent.env(env)
  }
  NULL
}
