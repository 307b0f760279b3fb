# What fleet_map() sends: the plan, which each runner gets once, and an order for each item.

# A capture (see capture.R) of all that the items share. It refuses what is sure to be needed and
# cannot be sent, before any work.
capture_map <- function(map) {
  roots <- list(.f = map$fn, .arguments = map$arguments, .setup = map$setup)
  capture <- capture_code(roots, map$globals)
  # An option may be a function, whose variables then decide a result as those of `.f` do.
  named <- intersect(names(.Options), code_facts(captured_variables(capture), "strings"))
  if (length(functions <- Filter(is.function, lapply(named, getOption)))) {
    capture_values(capture, list(options = functions), optional = TRUE)
  }
  map$references <- lapply(map$items, references_in, capture)
  globals <- lapply(map$globals, function(need) {
    capture$variables[[paste(environment_id(binding_env(need$names, need$env)), need$names)]]
  })
  holders <- c(captured_variables(capture, paste("roots", names(roots))), map$references, globals)
  names <- c(
    ".f",
    "...",
    ".setup",
    rep(".x", length(map$items)),
    lapply(map$globals, `[[`, "names")
  )
  for (place in which(vapply(holders, function(holder) !is.null(holder$unsendable), TRUE))) {
    abort_argument(
      c(
        "{.var {names[[place]]}} holds {holders[[place]]$unsendable}, which cannot be sent to
         another process.",
        i = runner_ways_out$unsendable
      ),
      call = map$call
    )
  }
  capture
}

# The records of the variables that only one item needs: `.x` itself, and those that it refers to.
# Most items are plain data, for which no search is needed.
item_variables <- function(map, item) {
  if (!length(map$references[[item]]$needs)) {
    binding <- list(home = "roots", name = ".x", value = map$items[[item]])
    return(list(c(map$references[[item]], list(binding = binding))))
  }
  capture <- capture_item(map, map$capture, item)
  captured_variables(capture, setdiff(capture$keys, map$capture$keys))
}

capture_item <- function(map, capture, item) {
  capture <- copy_capture(capture)
  capture_values(capture, list(.x = map$items[[item]]))
  capture_methods(capture)
  capture
}

# Writes the plan into a file. Returns that `file`, and the environment variables that a runner must
# have, as `env`.
write_plan <- function(map) {
  is_remote <- !is.null(map$compute)
  map$sent <- capture_state(copy_capture(map$capture), remote = is_remote)
  variables <- captured_variables(map$capture)
  map$table_keys <- names(Filter(function(variable) length(variable$tables), variables))
  python <- python_wishes()
  plan <- list(
    update = capture_update(NULL, map$sent),
    python = python,
    starts_keras = python$has_keras || python$keras %in% code_facts(variables, "packages"),
    is_seeded = !is.null(map$seed),
    setup_seed = map$setup_seed,
    kinds = RNGkind(),
    has_logs = !is.null(map$logs),
    notes_files = !is.null(map$checkpoint),
    own_folders = normalizePath(as.character(c(map$checkpoint, map$logs)), mustWork = FALSE)
  )
  env <- c(RETICULATE_PYTHON = chosen_python())
  if (is_remote) {
    of_items <- lapply(seq_along(map$items), item_variables, map = map)
    env <- named_environment(c(variables, unlist(of_items, recursive = FALSE)))
    env <- c(env[!names(env) %in% machine_variables], KERAS_BACKEND = chosen_backend())
  }
  file <- file.path(map$folder, "plan")
  tryCatch(write_value(plan, file), error = function(condition) {
    check_temporary_folder(map$folder, map$call, parent = condition)
    stop(condition)
  })
  list(file = file, env = env)
}

# The environment variables that describe a machine. A daemon keeps its own.
machine_variables <- c(
  c("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "KERAS_BACKEND", "RETICULATE_PYTHON"),
  c("HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "R_HOME", "R_LIBS", "R_LIBS_USER", "TMPDIR")
)

# Takes the next item from the queue, and returns its order. An item may change a data.table in
# place, so each gets those afresh.
next_order <- function(map) {
  item <- map$queue[[1]]
  map$queue <- map$queue[-1]
  order <- list(item = item, seed = map$seeds[[item]])
  if (!is.null(map$checkpoint)) {
    order$strings <- item_strings(map, item)
    order$stored <- map$unchecked[[as.character(item)]]$inputs
  }
  if (length(map$references[[item]]$needs) || length(map$table_keys)) {
    order$update <- capture_update(map$sent, capture_item(map, map$sent, item), map$table_keys)
  } else {
    order["value"] <- list(map$items[[item]])
  }
  order
}

write_value <- function(value, path) {
  file <- file(path, "wb")
  on.exit(close(file))
  serialize(value, file, xdr = FALSE)
}

read_value <- function(path) {
  file <- file(path, "rb")
  on.exit(close(file))
  unserialize(file)
}
