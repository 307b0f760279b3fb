# A function that can leave its session, with all that it uses.

# A copy of `fn` that holds the variables that it names, the global ones too, and no others. Its own
# frames may hold all of an item's data. `keep(values)` says what is kept of some variables.
# `copies` has the functions that have been copied so far, by their addresses.
trimmed <- function(fn, keep = identity, copies = new.env(parent = emptyenv())) {
  if (rlang::is_bare_list(fn)) {
    return(map_elements(fn, \(part) trimmed(part, keep, copies)))
  }
  if (typeof(fn) != "closure" || is.object(fn) || !is_scripts_environment(environment(fn))) {
    return(fn)
  }
  address <- rlang::obj_address(fn)
  if (is.null(copies[[address]])) {
    env <- new.env(parent = topenv(environment(fn), NULL))
    # A source reference holds the text of the whole script.
    copies[[address]] <- rlang::set_env(utils::removeSource(fn), env)
    if (is_keras_class(fn)) {
      copy_keras_class(environment(fn), env, keep, copies)
    } else {
      copy_variables(list(fn), environment(fn), env, keep, copies)
    }
  }
  copies[[address]]
}

# Copies what the code of some `functions` names. What an attached package provides is only looked
# up when it is needed, since the package may be neither attached nor the same by then.
copy_variables <- function(functions, from, to, keep, copies) {
  names <- unlist(lapply(functions, \(fn) outer_names(outer_variables(code_of(fn)))))
  for (name in unique(names)) {
    home <- binding_env(name, from)
    if (startsWith(environmentName(home), "package:")) {
      lookup <- call("::", as.symbol(sub("^package:", "", environmentName(home))), as.symbol(name))
      do.call(delayedAssign, list(name, lookup, baseenv(), to))
    } else if (is_scripts_environment(home) && !bindingIsActive(name, home)) {
      value <- keep(tryCatch(mget(name, home), error = do_nothing))
      list2env(lapply(value, trimmed, keep, copies), to)
    }
  }
}

# The result of keras3::Layer() and its like makes its Python class at first use, by a promise. The
# copy gets that promise afresh. The class's methods see the variables of its `parent_env`.
copy_keras_class <- function(from, to, keep, copies) {
  for (name in names(from)) {
    value <- settled_value(name, from)
    if (is_plain_binding(from, name) && !inherits(value, "python.builtin.object")) {
      assign(name, value, to)
    } else {
      do.call(delayedAssign, list(name, do.call(substitute, list(as.symbol(name), from)), to, to))
    }
  }
  if (is.environment(from$parent_env)) {
    to$parent_env <- new.env(parent = topenv(from$parent_env, NULL))
    is_method <- \(member) typeof(member) == "closure"
    methods <- Filter(is_method, c(from$members, from$private))
    inherited <- rlang::new_function(NULL, from$inherit)
    copy_variables(c(methods, inherited), from$parent_env, to$parent_env, keep, copies)
    to$members <- trimmed(from$members, keep, copies)
    to$private <- trimmed(from$private, keep, copies)
  }
}
