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
  if (is.primitive(value)) {
    return(deparse(value))
  }
  if (is.function(value)) {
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

# The variables from outside that `code` may read, each as a path. `a$b` gives `c("a", "b")`, so
# that a change to another field of `a` does not count. One that `code` sets with `<<-` is left
# out, since a fit changes it.
outer_names <- function(code) {
  found <- new.env(parent = emptyenv())
  # Goes through `code` in the order in which it runs. Returns the names that are then `local`.
  walk <- function(code, local) {
    if (length(path <- as_path(code))) {
      found$paths <- c(found$paths, if (!path[[1]] %in% local) list(path))
      return(local)
    }
    if (!is.call(code)) {
      return(local)
    }
    parts <- as.list(code)
    switch(
      if (is.symbol(code[[1]])) as.character(code[[1]]) else "",
      `::` = ,
      `:::` = local,
      `$` = ,
      `@` = walk(code[[2]], local),
      `function` = {
        lapply(c(as.list(code[[2]]), parts[3]), walk, c(local, names(code[[2]])))
        local
      },
      `if` = {
        local <- walk(code[[2]], local)
        intersect(walk(code[[3]], local), walk(parts[4][[1]], local))
      },
      `for` = walk(code[[4]], c(walk(code[[3]], local), all.vars(code[[2]]))),
      `%<-%` = c(walk(code[[3]], local), all.vars(code[[2]])),
      `<-` = ,
      `=` = ,
      `<<-` = {
        name <- utils::head(all.vars(code[[2]]), 1)
        found$set <- c(found$set, if (rlang::is_call(code, "<<-")) name)
        c(walk(if (is.call(code[[2]])) code[[2]], walk(code[[3]], local)), name)
      },
      Reduce(function(local, i) walk(code[[i]], local), seq_along(code), local)
    )
  }
  walk(code, "")
  Filter(function(path) !path[[1]] %in% found$set, unique(found$paths))
}

as_path <- function(code) {
  if (is.symbol(code)) {
    as.character(code)
  } else if (rlang::is_call(code, "$") && is.symbol(code[[2]]) && is.symbol(code[[3]])) {
    c(as.character(code[[2]]), as.character(code[[3]]))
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
