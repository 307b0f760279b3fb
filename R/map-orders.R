# What fleet_map() sends: the plan, which each runner gets once, and an order for each item.
#
# `work` is a list of the `items`, the function `fn`, its further `arguments`, the `setup` function,
# the needs of the `globals`, `devices_each`, the seeds of seeds_of_items(), and the user's `call`.

# Adds a `capture` (see capture-code.R) of all that the items share, and each item's own
# `references`. It refuses what is sure to be needed and cannot be sent, before any item runs.
with_capture <- function(work) {
  roots <- list(.f = work$fn, .arguments = work$arguments, .setup = work$setup)
  capture <- capture_code(roots, work$globals)
  # An option may be a function, whose variables then decide a result as those of `.f` do.
  named <- intersect(names(.Options), code_facts(captured_variables(capture), "strings"))
  if (length(functions <- Filter(is.function, lapply(named, getOption)))) {
    capture_values(capture, list(options = functions), optional = TRUE)
  }
  work$references <- lapply(work$items, references_in, capture)
  globals <- lapply(work$globals, function(need) {
    capture$variables[[paste(environment_id(binding_env(need$names, need$env)), need$names)]]
  })
  holders <- c(captured_variables(capture, paste("roots", names(roots))), work$references, globals)
  names <- c(
    ".f",
    "...",
    ".setup",
    rep(".x", length(work$items)),
    lapply(work$globals, `[[`, "names")
  )
  for (place in which(vapply(holders, function(holder) !is.null(holder$unsendable), TRUE))) {
    abort_argument(
      c(
        "{.var {names[[place]]}} holds {holders[[place]]$unsendable}, which cannot be sent to
         another process.",
        i = runner_ways_out$unsendable
      ),
      call = work$call
    )
  }
  work$capture <- capture
  work
}

# The records of the variables that only one item needs: `.x` itself, and those that it refers to.
# Most items are plain data, for which no search is needed.
item_variables <- function(work, item) {
  if (!length(work$references[[item]]$needs)) {
    binding <- list(home = "roots", name = ".x", value = work$items[[item]])
    return(list(c(work$references[[item]], list(binding = binding))))
  }
  capture <- capture_item(work, work$capture, item)
  captured_variables(capture, setdiff(capture$keys, work$capture$keys))
}

capture_item <- function(work, capture, item) {
  capture <- copy_capture(capture)
  capture_values(capture, list(.x = work$items[[item]]))
  capture_methods(capture)
  capture
}

# Writes the plan into a file. Returns that `file`, the environment variables that a runner must
# have as `env`, its `output` as start_child() takes it, and what order_for() needs.
new_orders <- function(map, is_remote) {
  work <- map$work
  sent <- capture_state(copy_capture(work$capture), remote = is_remote)
  variables <- captured_variables(work$capture)
  python <- python_wishes()
  plan <- list(
    update = capture_update(NULL, sent),
    python = python,
    starts_keras = python$has_keras || python$keras %in% code_facts(variables, "packages"),
    is_seeded = !is.null(work$seed),
    setup_seed = work$setup_seed,
    kinds = RNGkind(),
    has_logs = !is.null(map$display$logs),
    notes_files = !is.null(map$store),
    own_folders = c(character(), map$store$folder, map$display$logs)
  )
  env <- c(RETICULATE_PYTHON = chosen_python())
  if (is_remote) {
    of_items <- lapply(seq_along(work$items), item_variables, work = work)
    env <- named_environment(c(variables, unlist(of_items, recursive = FALSE)))
    env <- c(env[!names(env) %in% machine_variables], KERAS_BACKEND = chosen_backend())
  }
  file <- file.path(map$folder, "plan")
  tryCatch(write_value(plan, file), error = function(condition) {
    check_temporary_folder(map$folder, work$call, parent = condition)
    stop(condition)
  })
  table_keys <- names(Filter(function(variable) length(variable$tables), variables))
  c(
    list(file = file, env = env, output = if (plan$has_logs) "joined" else "apart"),
    list(work = work, store = map$store, sent = sent, table_keys = table_keys)
  )
}

# The environment variables that describe a machine. A daemon keeps its own.
machine_variables <- c(
  c("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "KERAS_BACKEND", "RETICULATE_PYTHON"),
  c("HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "R_HOME", "R_LIBS", "R_LIBS_USER", "TMPDIR")
)

# An item may change a data.table in place, so each order has the tables afresh.
order_for <- function(orders, item) {
  work <- orders$work
  order <- list(item = item, seed = work$seeds[[item]])
  if (!is.null(orders$store)) {
    order$strings <- item_strings(orders$store, item)
    order$stored <- unchecked_inputs(orders$store, item)
  }
  if (length(work$references[[item]]$needs) || length(orders$table_keys)) {
    own <- capture_item(work, orders$sent, item)
    order$update <- capture_update(orders$sent, own, orders$table_keys)
  } else {
    order["value"] <- list(work$items[[item]])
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
