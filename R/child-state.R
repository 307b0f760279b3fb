# The code by which a child (see child-variables.R) takes on the session's state, and later undoes
# what the user's code has changed.

# Takes on the state from capture_state(). Only what the session has changed since the last call is
# set, so that what packages have set as they loaded here is kept.
enter_state <- function(child) {
  old <- child$state
  new <- c(child$roots$state, list(methods = child$roots$methods))
  if (dir.exists(new$folder %||% "")) {
    setwd(new$folder)
  }
  set_locale(new$locale)
  # A child is started with the session's environment variables.
  set_variables(changes(old$variables %||% new$variables, new$variables))
  for (package in setdiff(new$load, c(old$load, loadedNamespaces()))) {
    suppressWarnings(requireNamespace(package, quietly = TRUE))
  }
  set_search_path(sprintf("package:%s", new$attach), new$required)
  options(changes(old$options, new$options))
  methods <- changes(old$methods, new$methods)
  for (key in names(methods)) {
    table <- asNamespace(sub(" .*", "", key))$.__S3MethodsTable__.
    rlang::env_unbind(table, name <- sub("^[^ ]* ", "", key))
    if (!is.null(methods[[key]])) table[[name]] <- methods[[key]]
  }
  child$state <- new
}

# The elements of the named list `new` that differ from those of `old`, and NULL for each it lacks.
changes <- function(old, new) {
  names <- union(names(old), names(new))
  differs <- !vapply(names, function(name) identical(old[[name]], new[[name]]), TRUE)
  lapply(rlang::set_names(as.character(names[differs])), function(name) new[[name]])
}

set_variables <- function(values) {
  Sys.unsetenv(as.character(names(values)[!lengths(values)]))
  if (any(lengths(values) > 0)) {
    do.call(Sys.setenv, values[lengths(values) > 0])
  }
}

current_locale <- function() {
  vapply(c("LC_COLLATE", "LC_CTYPE", "LC_MONETARY", "LC_TIME"), Sys.getlocale, "")
}

set_locale <- function(locale) {
  for (category in names(locale)[locale != current_locale()]) {
    Sys.setlocale(category, locale[[category]])
  }
}

# Makes the search path the `wanted` packages. One that is not `required` may be missing.
set_search_path <- function(wanted, required) {
  attached <- function() setdiff(search(), c(".GlobalEnv", "Autoloads", "package:base"))
  wanted <- setdiff(wanted, "package:base")
  while (!identical(attached(), utils::tail(wanted, length(attached())))) {
    suppressWarnings(detach(pos = 2, force = TRUE))
  }
  for (package in rev(sub("^package:", "", setdiff(wanted, attached())))) {
    if (package %in% required || requireNamespace(package, quietly = TRUE)) {
      suppressMessages(library(package, character.only = TRUE, warn.conflicts = FALSE))
    } else {
      warning("The package ", package, " is attached in the session, but missing on this machine.")
    }
  }
}

# Has `action` called once Keras has been imported, without loading reticulate for that.
when_keras_starts <- function(action) {
  register <- function(...) reticulate::py_register_load_hook("keras", action)
  if (isNamespaceLoaded("reticulate")) {
    register()
  } else {
    setHook(packageEvent("reticulate", "onLoad"), register)
  }
}

# The settings of this process that the user's code can change.
process_settings <- function() {
  list(
    options = as.list(.Options),
    variables = environment_variables(),
    search = search(),
    folder = getwd(),
    locale = current_locale(),
    libraries = .libPaths()
  )
}

# Notes the state to which restore_baseline() returns.
note_baseline <- function(child) {
  tables <- method_tables()
  child$baseline <- list(
    settings = process_settings(),
    namespaces = loadedNamespaces(),
    has_python = has_python(),
    tables = tables,
    table_sizes = lengths(tables),
    methods = registered_methods(),
    copies = as.list(child$copies),
    bindings = lapply(as.list(child$copies), bindings_of)
  )
}

has_python <- function() isNamespaceLoaded("reticulate") && reticulate::py_available()

# Whether the user's code has made changes that cannot be undone, so that the child must be
# replaced. An option or a variable that has appeared along with a package may be that package's
# own. The search for registered methods is slow, so it is made only if there is a sign of one.
is_spent <- function(child) {
  before <- child$baseline
  has_new <- function(now, then) !all(names(now) %in% names(then))
  has_python() != before$has_python ||
    (length(loadedNamespaces()) != length(before$namespaces) &&
      (has_new(.Options, before$settings$options) ||
        has_new(environment_variables(), before$settings$variables))) ||
    ((child$may_register || !identical(lengths(before$tables), before$table_sizes)) &&
      !identical(registered_methods(), before$methods))
}

restore_baseline <- function(child) {
  baseline <- child$baseline
  restore_settings(baseline$settings)
  child$copies <- list2env(baseline$copies, parent = emptyenv())
  for (id in names(baseline$copies)) {
    restore_bindings(baseline$copies[[id]], baseline$bindings[[id]])
  }
  child$baseline$namespaces <- loadedNamespaces()
  child$baseline$table_sizes <- lengths(baseline$tables)
}

restore_settings <- function(then) {
  now <- process_settings()
  if (!identical(now, then)) {
    .libPaths(then$libraries, include.site = FALSE)
    if (!identical(now$search, then$search)) {
      restore_search_path(then$search)
    }
    set_locale(then$locale)
    options(changes(as.list(.Options), then$options))
    set_variables(changes(as.list(now$variables), as.list(then$variables)))
    if (!is.null(then$folder)) setwd(then$folder)
  }
  if (.Device != "null device") {
    grDevices::graphics.off()
  }
}

restore_search_path <- function(path) {
  while (!all(search() %in% path)) {
    suppressWarnings(detach(pos = match(FALSE, search() %in% path), force = TRUE))
  }
  if (!identical(search(), path)) {
    packages <- grep("^package:", path, value = TRUE)
    set_search_path(packages, sub("^package:", "", packages))
  }
}

bindings_of <- function(env) {
  names <- names(env)
  names <- names[names != ".Random.seed"]
  is_active <- rlang::env_binding_are_active(env, names)
  active <- lapply(rlang::set_names(names[is_active]), activeBindingFunction, env)
  list(plain = mget(names[!is_active], env), active = active, attributes = attributes(env))
}

restore_bindings <- function(env, then) {
  if (!identical(bindings_of(env), then, num.eq = FALSE)) {
    rm(list = names(env), envir = env)
    list2env(then$plain, env)
    for (name in names(then$active)) {
      makeActiveBinding(name, then$active[[name]], env)
    }
    attributes(env) <- then$attributes
  }
}
