# Lines of text that tell a value from others, and are the same in every session. Of a function
# they cover the code, without comments or layout, and the user's variables that it refers to.
# Stored files are compared with these lines, so a change to them needs a new format.
#
# The lines cover everything if they are `whole`. Otherwise they leave out what may change while
# a function stays the same loss: environments, attributes, the variables that it sets with `<<-`,
# and the fields of a list that it does not name. `format_2` gives the lines as that format of
# checkpoints had them.
fingerprint <- function(value, whole = TRUE, format_2 = FALSE) {
  seen <- list()
  # A function or an environment is described once, since it may refer to itself.
  once <- function(x, lines) {
    if (!is.na(place <- Position(\(other) rlang::is_reference(other, x), seen))) {
      return(paste("as number", place))
    }
    seen[[length(seen) + 1]] <<- x
    lines
  }
  of_code <- function(code, env, depth) {
    used <- if (whole) outer_names(code) else unchanging_paths(code, format_2)
    c(trimws(deparse(code, width.cutoff = 500)), of(lapply(used, users_value, env), depth))
  }
  of_each <- function(x, depth) unlist(lapply(unclass(x), of, depth + 1), use.names = FALSE)
  of <- function(x, depth) {
    if (inherits(x, "python.builtin.object") || (!whole && depth > 5)) {
      NULL
    } else if (is.primitive(x)) {
      if (!format_2) deparse(x)
    } else if (is.function(x)) {
      lines <- \() of_code(code_of(x), environment(x), depth)
      if (whole) once(x, lines()) else lines()
    } else if (!whole) {
      if (is.list(x)) of_each(x, depth) else sample_of(x)
    } else if (is.environment(x)) {
      c(environmentName(x), if (is_users_environment(x)) once(x, of(variables_of(x), depth)))
    } else if (is.language(x)) {
      of_code(x, environment(x) %||% emptyenv(), depth)
    } else if (is.list(x) || isS4(x)) {
      parts <- c(if (is.list(x)) unclass(x), attributes(x))
      c(length(parts), names(attributes(x)), of_each(parts, depth))
    } else {
      value_checksum(if (is.atomic(x)) x)
    }
  }
  of(value, 0)
}

unchanging_paths <- function(code, format_2) {
  found <- outer_variables(code, format_2)
  Filter(function(path) !path[[1]] %in% found$set, found$read)
}

# A large vector is represented by evenly spaced elements.
sample_of <- function(x) {
  if (is.atomic(x) && length(x)) {
    places <- round(seq(1, length(x), length.out = min(length(x), 10000)))
    c(length(x), as.character(.subset(x, places)))
  }
}

is_users_environment <- function(env) !exists_in_loader(env) && !isNamespace(env)

variables_of <- function(env) {
  lapply(rlang::set_names(sort(names(env), method = "radix")), \(name) {
    read_binding(name, env)$value
  })
}

checksum <- function(bytes) cli::hash_raw_md5(bytes)

# The first 14 bytes of a serialized value name the version of R.
value_checksum <- function(x) checksum(serialize(x, NULL, version = 2)[-(1:14)])

# For each R function in a model's loss, the texts by which a checkpoint tells it from another:
# today's, and that of format 2.
loss_code <- function(object) {
  lapply(core()$r_functions_in_loss(object), function(fn) {
    vapply(c(FALSE, TRUE), \(format_2) paste(fingerprint(fn, FALSE, format_2), collapse = "\n"), "")
  })
}
