# The variables that callbacks and generators use outside themselves.

# Searches `functions`, and the user's functions that they call. Returns the variables that they
# `set`, with `<<-` or as a field of an environment: each has its `env`, its `name` and a `label`,
# under a key as in a capture. Also returns the `keys` of all variables that they use.
variables_used <- function(functions) {
  found <- rlang::new_environment(list(set = list(), keys = character(), seen = list()))
  key_of <- function(env, name) paste(environment_id(env), name)
  note_set <- function(env, name, label = name) {
    found$set[[key_of(env, name)]] <- list(env = env, name = name, label = label)
  }
  visit <- function(fn) {
    if (typeof(fn) != "closure" || any(vapply(found$seen, rlang::is_reference, TRUE, fn))) {
      return()
    }
    found$seen <- c(found$seen, fn)
    outer <- outer_variables(code_of(fn))
    for (name in outer$set) {
      home <- binding_env(name, environment(fn))
      home <- if (identical(home, emptyenv())) globalenv() else home
      if (is_scripts_environment(home)) note_set(home, name)
    }
    for (path in outer$read) {
      home <- binding_env(path[[1]], environment(fn))
      if (!is_scripts_environment(home)) {
        next
      }
      found$keys <- c(found$keys, key_of(home, path[[1]]))
      value <- settled_value(path[[1]], home, may_force = !path[[1]] %in% outer$values)
      if (length(path) > 1 && is_scripts_environment(value)) {
        found$keys <- c(found$keys, key_of(value, path[[2]]))
        if (list(path) %in% outer$fields) {
          note_set(value, path[[2]], paste(path, collapse = "$"))
        }
        visit(settled_value(path[[2]], value))
      } else {
        visit(if (length(path) > 1 && is.list(value)) .subset2(value, path[[2]]) else value)
      }
    }
  }
  lapply(functions, visit)
  list(set = found$set, keys = c(found$keys, names(found$set)))
}

is_scripts_environment <- function(x) {
  is.environment(x) &&
    !inherits(x, "python.builtin.object") &&
    (identical(x, globalenv()) || is_users_environment(x))
}

# A variable's value, or NULL if it is missing, or if code would have to run for it.
settled_value <- function(name, env, may_force = FALSE) {
  if (exists(name, env, inherits = FALSE) && (may_force || is_plain_binding(env, name))) {
    tryCatch(get(name, env), error = do_nothing)
  }
}

# Gets and sets those of the `variables` that have plain values. A checkpoint knows each by its
# label, and can set no other. NULL if there are none.
variables_access <- function(variables) {
  if (!length(variables)) {
    return(NULL)
  }
  names(variables) <- make.unique(vapply(variables, `[[`, "", "label"), " ")
  is_settable <- function(its) {
    is_plain(settled_value(its$name, its$env)) &&
      !(exists(its$name, its$env, inherits = FALSE) && bindingIsActive(its$name, its$env))
  }
  is_there <- \(its) {
    exists(its$name, its$env, inherits = FALSE) && is_plain_binding(its$env, its$name)
  }
  list(
    function() {
      there <- Filter(\(its) is_there(its) && is_settable(its), variables)
      if (length(there)) lapply(there, \(its) as_parts(settled_value(its$name, its$env)))
    },
    function(stored) {
      for (label in intersect(names(stored), names(Filter(is_settable, variables)))) {
        assign(variables[[label]]$name, from_parts(stored[[label]]), variables[[label]]$env)
      }
    }
  )
}

# Whether the variables that some `generators` have `set` say all about how far these have got, and
# are small enough to be noted at each step. A connection or an iterator has a place of its own.
can_set_back <- function(generators, set) {
  values <- lapply(set, \(its) settled_value(its$name, its$env))
  variables <- if (length(set)) variables_behind(generators)
  has_place <- function(variable) {
    !is.null(variable$problem) && anyNA(described(variable$binding$value))
  }
  has_connection <- function(variable) grepl("connection", variable$unsendable %||% "")
  is_plain(values) &&
    utils::object.size(values) < 2^23 &&
    !any(vapply(variables, \(variable) has_place(variable) || has_connection(variable), TRUE))
}

variables_behind <- function(value) {
  capture <- new_capture()
  capture_values(capture, list(.f = value), optional = TRUE)
  captured_variables(capture)
}

# The marks by which a checkpoint knows a generator or a batch_source(): a digest of its code and
# all its variables, and one without those that it or a callback sets. `assigned` has the keys of
# the latter. NULL if it holds something whose content cannot be seen, such as a Python iterator.
source_marks <- function(source, assigned) {
  functions <- if (is.function(source)) list(source) else source[c("fn", "setup")]
  variables <- lapply(variables_behind(functions), function(variable) {
    binding <- variable$binding
    binding$value <- if (!is.null(variable$problem)) described(binding$value) else binding$value
    list(binding = binding, is_hidden = !is.null(variable$problem) && anyNA(binding$value, TRUE))
  })
  if (any(vapply(variables, `[[`, TRUE, "is_hidden"))) {
    return(NULL)
  }
  is_state <- names(variables) %in% c(assigned, names(variables_used(functions)$set))
  # An unseeded generator may have drawn the order of its first pass as it was made.
  state <- lapply(variables[is_state], function(variable) {
    value <- variable$binding$value
    variable$binding$value <- if (is.numeric(value)) sort(c(value), na.last = TRUE) else value
    variable
  })
  labels <- rlang::new_environment()
  fixed <- digest_of(describe_variables(variables[!is_state], labels))
  list(paste(fixed, digest_of(describe_variables(state, labels))), fixed)
}

# A list of what can be told of the Python objects and connections in `x`, with NA for any other.
described <- function(x) {
  if (inherits(x, "python.builtin.object")) {
    if (reticulate::py_has_attr(x, "__array__")) {
      list(digest_of(without_tensors(x)))
    } else {
      is_code <- any(grepl("^(tf_)?keras.*[.](Layer|SeedGenerator)$|builtin[.]module$", class(x)))
      list(if (is_code) sub(".*[.]", "", class(x)[[1]]) else NA)
    }
  } else if (inherits(x, "connection")) {
    list(tryCatch(summary(x)$description, error = \(error) NA))
  } else if (!is.null(unsendable_kind(x))) {
    list(class(x)[[1]])
  } else if (is.list(x)) {
    unlist(lapply(unclass(x), described), recursive = FALSE)
  } else {
    list(digest_of(x))
  }
}
