# The search for the variables that a piece of R code takes from outside. Fingerprints use it, and
# so do the captures that go to other processes.
#
# codetools and globals both miss some: a name that is read and then assigned, or that an inner
# function has as an argument or a variable.

# The names of all outer variables that outer_variables() has `found`.
outer_names <- function(found) {
  unique(c(vapply(found$read, `[[`, "", 1), found$set, found$setters))
}

# A function's arguments and body, without its environment or source text.
code_of <- function(fn) call("function", formals(fn), body(fn))

# Returns what `code` may `read`, as paths: `a$b` gives `c("a", "b")`. Also returns the names that
# it may `set` with `<<-`, and the `setters` that it calls, such as `names<-`. `fields` are the
# paths that it assigns to. `values` are the names that it reads other than to call them. `packages`
# stand before its `::`, and `strings` are its constants of that type.
# The search of `format_2` checkpoints passed over what is assigned to a field, as in `a$b <- c`.
outer_variables <- function(code, format_2 = FALSE) {
  found <- new.env(parent = emptyenv())
  # Goes through `code` in the order in which it runs. Returns the names that are then `local`.
  walk <- function(code, local, is_called = FALSE) {
    force(local)
    if (length(path <- as_path(code))) {
      if (!path[[1]] %in% c(local, "")) {
        found$read <- c(found$read, list(path))
        found$values <- c(found$values, if (!is_called || length(path) > 1) path[[1]])
      }
      return(local)
    }
    if (!is.call(code)) {
      found$strings <- c(found$strings, if (is.character(code)) code)
      return(local)
    }
    switch(
      if (is.symbol(code[[1]]) && length(code) > 2) as.character(code[[1]]) else "",
      `::` = ,
      `:::` = {
        found$packages <- c(found$packages, as.character(code[[2]]))
        local
      },
      `$` = ,
      `@` = walk(code[[2]], local),
      `function` = {
        lapply(c(as.list(code[[2]]), as.list(code)[3]), walk, c(local, names(code[[2]])))
        local
      },
      `if` = {
        local <- walk(code[[2]], local)
        intersect(walk(code[[3]], local), walk(as.list(code)[4][[1]], local))
      },
      `for` = walk(code[[4]], c(walk(code[[3]], local), all.vars(code[[2]]))),
      `%<-%` = c(walk(code[[3]], local), all.vars(code[[2]])),
      `<-` = ,
      `=` = ,
      `<<-` = assignment(code[[2]], code[[3]], local, rlang::is_call(code, "<<-")),
      Reduce(function(local, i) walk(code[[i]], local, i == 1), seq_along(code), local)
    )
  }
  assignment <- function(target, value, local, is_outer) {
    name <- utils::head(all.vars(target), 1)
    setters <- setters_in(target)
    found$set <- c(found$set, if (is_outer) name)
    found$setters <- c(found$setters, setters)
    found$fields <- c(found$fields, field_in(target))
    before <- found$read
    local <- walk(value, local)
    if (format_2 && length(setters) && all(setters %in% c("$<-", "@<-"))) {
      found$read <- before
    }
    c(walk(if (is.call(target)) target, local), name)
  }
  walk(code, character())
  found$read <- unique(found$read)
  as.list(found)
}

# The functions that an assignment to `target` calls. For `names(x)[2]`, they are `[<-` and
# `names<-`.
setters_in <- function(target) {
  if (is.call(target) && length(target) > 1) {
    c(if (is.symbol(target[[1]])) paste0(target[[1]], "<-"), setters_in(target[[2]]))
  }
}

# For a `target` such as `a$b[1]`, a list of the path `c("a", "b")`. Otherwise NULL.
field_in <- function(target) {
  if (length(path <- as_path(target)) == 2) {
    list(path)
  } else if (is.call(target) && length(target) > 1) {
    field_in(target[[2]])
  }
}

as_path <- function(code) {
  if (is.symbol(code)) {
    sub("^[.][.][0-9]+$", "...", as.character(code))
  } else if (rlang::is_call(code, "$", n = 2) && is.symbol(code[[2]]) && is.symbol(code[[3]])) {
    c(as.character(code[[2]]), as.character(code[[3]]))
  }
}

# The value at a `path` from outer_variables(), or NULL if it belongs to a package.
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
