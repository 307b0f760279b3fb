# The code by which a child, which is a loader or a runner, builds its copies of the session's
# variables. A loader gets these functions without our namespace; see loader_main().

# `copies` has the child's copy of each captured environment, by its id. `ways_out` are the hints
# for an error about a variable that the child lacks.
new_child <- function(ways_out) {
  roots <- new.env(parent = emptyenv())
  copies <- list2env(list(global = globalenv(), roots = roots), parent = emptyenv())
  list2env(list(copies = copies, roots = roots, ways_out = ways_out), parent = emptyenv())
}

# Carries out a result of capture_update().
apply_update <- function(child, update) {
  copies <- child$copies
  copy_of <- function(id) copies[[id]] <- copies[[id]] %||% new.env(parent = emptyenv())
  content <- unserialize(update, refhook = copy_of)
  for (id in names(content$environments)) {
    copy <- copy_of(id)
    record <- content$environments[[id]]
    if (!identical(parent.env(copy), record$parent)) {
      parent.env(copy) <- record$parent
    }
    attributes(copy) <- record$attributes
  }
  for (binding in c(content$remove, content$set)) {
    rlang::env_unbind(copy_of(binding$home), binding$name)
  }
  for (binding in content$set) {
    bind_variable(child, binding, copy_of(binding$home))
  }
  for (id in names(content$guarded)) {
    guard_others(child, copy_of(id), content$guarded[[id]])
  }
  rm(list = setdiff(names(copies), c("roots", names(content$guarded))), envir = copies)
  child$may_register <- isTRUE(child$may_register) || content$registers
  provide_variables(child)
}

bind_variable <- function(child, binding, home) {
  if (!is.null(binding$problem)) {
    guard(home, binding$name, binding$problem, child$ways_out$unsendable)
  } else if (binding$active) {
    makeActiveBinding(binding$name, binding$value, home)
  } else if (binding$name == "...") {
    frame_of <- function(...) {
      list(...)
      environment()
    }
    frame <- do.call(frame_of, binding$value, quote = TRUE, envir = baseenv())
    list2env(mget("...", frame), home)
  } else {
    assign(binding$name, binding$value, home)
  }
}

# Guards those of the session's `names` in `env` that have not been sent.
guard_others <- function(child, env, names) {
  rlang::env_unbind(env, guarded_names(env, setdiff(names(env), names)))
  for (name in setdiff(names, names(env))) {
    problem <- sprintf("`%s` was not sent to this process, since no code names it.", name)
    guard(env, name, problem, child$ways_out$missing)
  }
}

guarded_names <- function(env, names) {
  names <- names[rlang::env_binding_are_active(env, names)]
  Filter(function(name) inherits(activeBindingFunction(name, env), "kerasfleet_guard"), names)
}

# A guard stands in for a variable of the session's that the child lacks. To read it is an error,
# where a missing variable might silently give another result. Code that only seems to use the
# variable, as when a column has the same name, is not troubled. A guard can be assigned to.
guard <- function(env, name, problem, ways_out) {
  known <- list(env = env, name = name, problem = problem, ways_out = ways_out)
  stand_in <- function(value) {
    if (!missing(value)) {
      rm(list = name, envir = env)
      return(assign(name, value, env))
    }
    class <- paste0("kerasfleet_error", c("_variable", "_argument", ""))
    error <- rlang::error_cnd(class, message = problem, body = c(i = ways_out))
    # This tells refusing_guarded(), even if the user's code catches the error.
    signalCondition(structure(list(error = error), class = c("kerasfleet_guarded", "condition")))
    stop(error)
  }
  environment(stand_in) <- list2env(known, parent = baseenv())
  makeActiveBinding(name, structure(stand_in, class = "kerasfleet_guard", problem = problem), env)
}

# Evaluates `code`, which is an error if it has read a guard.
refusing_guarded <- function(child, code) {
  child$guard_error <- NULL
  value <- withCallingHandlers(
    code,
    kerasfleet_guarded = \(condition) child$guard_error <- child$guard_error %||% condition$error,
    error = function(condition) stop_if_guard_was_read(child)
  )
  stop_if_guard_was_read(child)
  value
}

stop_if_guard_was_read <- function(child) {
  if (!is.null(child$guard_error)) stop(child$guard_error)
}

# Runs the user's `setup` function with a seed. Returns the variables that it provides.
run_setup <- function(setup, seed) {
  set.seed(seed)
  result <- withVisible(if (!is.null(setup)) setup())
  # A last line such as options() returns a named list too, but invisibly.
  if (!result$visible || !rlang::is_bare_list(result$value) || is.null(names(result$value))) {
    return(list())
  }
  if (!rlang::is_dictionaryish(result$value)) {
    stop("Each element of the list that the setup function returns must have a name of its own.")
  }
  result$value
}

# The variables from a `setup` function are global, and take the place of any guard of their name.
provide_variables <- function(child) {
  provided <- child$provided
  for (env in if (length(provided)) as.list(child$copies)) {
    names <- intersect(names(provided), names(env))
    names <- if (identical(env, globalenv())) names(provided) else guarded_names(env, names)
    rlang::env_unbind(env, names)
    list2env(provided[names], env)
  }
}

# `fn`, seeing the `variables` before all others.
with_variables <- function(fn, variables) {
  if (length(variables) && typeof(fn) == "closure" && !isNamespace(environment(fn))) {
    environment(fn) <- list2env(variables, parent = environment(fn))
  }
  fn
}
