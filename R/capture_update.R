# Brings a loader's copy of the captured variables (see capture.R) up to date.
#
# serialize() writes an id in place of each captured environment, and the loader keeps
# one copy for each id. So two variables that share an environment still do there.

# The changes that turn the capture `old`, which may be NULL, into `new`. NULL if there are none.
capture_update <- function(old, new) {
  variables <- as.list(new$variables, all.names = TRUE)
  is_new <- function(key) !identical(new$variables[[key]], old$variables[[key]])
  changed <- variables[vapply(names(variables), is_new, TRUE)]
  gone <- lapply(setdiff(names(old$variables), names(variables)), \(key) old$variables[[key]])
  if (!length(changed) && !length(gone) && identical(capture_context(old), capture_context(new))) {
    return(NULL)
  }
  content <- list(
    environments = lapply(as.list(new$environments), function(record) {
      list(parent = env_or_placeholder(record$parent), attributes = record$attributes)
    }),
    set = lapply(changed, \(variable) replace(variable$binding, "value", list(variable$value))),
    remove = lapply(gone, \(variable) variable$binding[c("home", "name")])
  )
  write_id <- function(x) {
    id <- if (is.environment(x)) environment_id(x)
    if (!is.null(id) && (id == "global" || !is.null(new$environments[[id]]))) id
  }
  list(
    is_first = is.null(old),
    folder = new$folder,
    load = new$load,
    attach = new$attach,
    content = serialize(content, NULL, xdr = FALSE, refhook = write_id)
  )
}

capture_context <- function(capture) {
  environments <- as.list(capture$environments, sorted = TRUE)
  list(capture$folder, capture$load, capture$attach, environments)
}

# Whether a loader has its own version of this environment, so that it need not be copied.
# Our own namespace is copied all the same, since loading it would load reticulate.
exists_in_loader <- function(env) {
  if (isNamespace(env)) {
    return(environmentName(env) != "kerasfleet")
  }
  identical(env, globalenv()) ||
    identical(env, emptyenv()) ||
    identical(env, baseenv()) ||
    startsWith(environmentName(env), "package:")
}

# The id by which a loader knows its copy of `env`. What attach() has put on the search path
# goes into the loader's global environment.
environment_id <- function(env) {
  name <- environmentName(env)
  is_global <- identical(env, globalenv()) || (nzchar(name) && name %in% search())
  attr(env, "kerasfleet_id") %||% if (is_global) "global" else rlang::obj_address(env)
}

# An empty environment that is serialized as `id`, and so becomes the loader's copy of that id.
placeholder_env <- function(id) {
  structure(new.env(parent = emptyenv()), kerasfleet_id = id)
}

# serialize() writes a namespace by name, without asking its `refhook` for an id. So a
# placeholder takes the place of our own namespace.
env_or_placeholder <- function(env) {
  if (isNamespace(env) && !exists_in_loader(env)) placeholder_env(environment_id(env)) else env
}

# Prepares a value's functions to run in a loader.
sendable <- function(x, compile) {
  if (rlang::is_bare_list(x) && any(vapply(x, is.recursive, TRUE))) {
    x[] <- lapply(x, sendable, compile)
  } else if (typeof(x) == "closure" && !is.object(x) && !is_package_function(x)) {
    if (compile) {
      # R's just-in-time compiler passes over a second copy of a function, whose loops would
      # then be slow.
      x <- compiler::cmpfun(utils::removeSource(x), list(suppressAll = TRUE))
    }
    if (isNamespace(environment(x))) environment(x) <- env_or_placeholder(environment(x))
  }
  x
}

# Runs in the loader, with base R alone.
apply_update <- function(update) {
  global <- globalenv()
  if (update$is_first) {
    rm(list = names(global), envir = global) # The process may have served another function.
  }
  if (!is.null(update$folder)) {
    setwd(update$folder)
  }
  lapply(update$load, loadNamespace)
  lapply(update$attach, library, character.only = TRUE)
  copies <- global$.kerasfleet_copies
  if (is.null(copies)) {
    copies <- global$.kerasfleet_copies <- list2env(list(global = global), parent = emptyenv())
  }
  copy_of <- function(id) {
    if (is.null(copies[[id]])) {
      copies[[id]] <- new.env(parent = emptyenv())
    }
    copies[[id]]
  }
  content <- unserialize(update$content, refhook = copy_of)
  for (id in names(content$environments)) {
    copy <- copy_of(id)
    record <- content$environments[[id]]
    if (!identical(parent.env(copy), record$parent)) {
      parent.env(copy) <- record$parent
    }
    attributes(copy) <- record$attributes
  }
  for (binding in c(content$remove, content$set)) {
    home <- copy_of(binding$home)
    if (exists(binding$name, home, inherits = FALSE)) rm(list = binding$name, envir = home)
  }
  frame_of <- function(...) {
    list(...)
    environment()
  }
  for (binding in content$set) {
    home <- copy_of(binding$home)
    if (binding$active) {
      makeActiveBinding(binding$name, binding$value, home)
    } else if (binding$name == "...") {
      frame <- do.call(frame_of, binding$value, quote = TRUE, envir = baseenv())
      list2env(mget("...", frame), home)
    } else {
      assign(binding$name, binding$value, home)
    }
  }
  rm(list = setdiff(names(copies), c("global", names(content$environments))), envir = copies)
  TRUE
}
