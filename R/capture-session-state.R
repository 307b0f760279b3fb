# What a child takes from the session, so that the user's code does there what it would do here.

# A capture (see capture-code.R) of the named `roots`, of the variables that `globals` names as seen
# from the environments that it lists, and of the user's S3 methods.
capture_code <- function(roots, globals = NULL, previous = NULL) {
  capture <- new_capture(previous)
  capture_values(capture, c(roots, list(methods = registered_methods())))
  capture_needs(capture, globals)
  capture_methods(capture)
  capture$global_names <- unique(unlist(lapply(global_environments(), names_to_guard)))
  capture
}

# Adds the session's `state` to a capture of code, for enter_state() in child-state.R. A child that
# is `lean` does without Python's packages unless the code uses them, since they are slow to load.
# One that is `remote` is on another machine.
capture_state <- function(capture, lean = FALSE, remote = FALSE) {
  variables <- captured_variables(capture)
  used <- unique(c(capture$from_packages, code_facts(variables, "packages")))
  loaded <- sort(union(loadedNamespaces(), used), method = "radix")
  unwanted <- if (lean) setdiff(Filter(needs_python, loaded), used)
  state <- list(
    folder = getwd(),
    locale = current_locale(),
    load = setdiff(loaded, unwanted),
    attach = setdiff(.packages(), unwanted),
    required = if (remote) unique(capture$from_packages) else .packages(),
    options = sendable_options(capture, code_facts(variables, "strings")),
    variables = if (!remote) as.list(environment_variables()),
    keras = if (reticulate::py_available()) keras_settings()$read(),
    python_folder = if (!remote) python_dir()
  )
  capture_values(capture, list(state = state), optional = TRUE)
  capture$previous <- NULL
  capture
}

needs_python <- function(package) {
  python <- c("kerasfleet", "keras", "keras3", "reticulate", "tensorflow", "tfdatasets")
  imports <- if (isNamespaceLoaded(package) && package != "base") getNamespaceImports(package)
  any(c(package, names(imports)) %in% python)
}

keras_settings <- function() {
  the$keras_settings <- the$keras_settings %||%
    suspendInterrupts(import_core("kerasfleet.bridge.keras_settings"))
}

# The options that do not belong to this process, or to a front end such as RStudio. One that holds
# an environment, or a closure that a package has made, is that package's running state. It is sent
# only if it is `named`.
sendable_options <- function(capture, named) {
  options <- options()
  is_state <- function(need) is.null(need$names) || !identical(topenv(need$env, NULL), globalenv())
  is_sendable <- function(name) {
    if (is.atomic(options[[name]]) && !is.object(options[[name]])) {
      return(TRUE)
    }
    found <- references_in(options[[name]], capture)
    is_own <- any(vapply(found$needs, is_state, TRUE)) ||
      any(code_facts(list(found), "symbols") %in% front_end_functions())
    is.null(found$unsendable) && (name %in% named || !is_own)
  }
  own <- c("device", "echo", "error", "warning.expression", "topLevelEnvironment")
  options[Filter(is_sendable, setdiff(names(options), own))]
}

front_end_functions <- function() {
  c(".Call", unlist(lapply(grep("^tools:", search()), ls, all.names = TRUE)))
}

# The strings in these records of variables that may name an option, a file or the like: all that
# are in code, and those of other values. A long vector is represented by evenly spaced elements.
named_strings <- function(variables) {
  values <- lapply(variables, function(variable) lapply(variable$strings, evenly_spaced))
  strings <- unique(c(code_facts(variables, "strings"), unlist(values, use.names = FALSE)))
  strings[!is.na(strings) & nchar(strings, "bytes") %in% 1:1000 & validEnc(strings)]
}

# The environment variables that the code in these records names. A string outside the code counts
# only if the code reads the environment, since a column of data may hold any word.
named_environment <- function(variables, symbols = code_facts(variables, "symbols")) {
  names <- if ("Sys.getenv" %in% symbols) {
    named_strings(variables)
  } else {
    code_facts(variables, "strings")
  }
  all <- environment_variables()
  all[sort(intersect(names(all), names), method = "radix")]
}
