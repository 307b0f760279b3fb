# The session's side of a loader: a child (see child-process.R) that makes the batches of a
# batch_source().
#
# A loader passes a batch's large arrays through a slot: a temporary file that both processes hold
# open, and that is deleted at once so that it cannot be left behind. `free` numbers the slots that
# are not in use.
start_loader <- function(folder, slot_count, call) {
  dir.create(folder, showWarnings = FALSE, recursive = TRUE)
  check_temporary_folder(folder, call)
  slots <- list()
  start <- function() {
    for (i in seq_len(slot_count)) {
      slots[[i]] <<- new_slot()
    }
    start_child(loader_main(), folder, connections = slots)
  }
  loader <- tryCatch(start(), error = function(condition) {
    lapply(slots, close)
    abort_loader("A loader could not be started.", folder, call, parent = condition)
  })
  list2env(list(slots = slots, free = seq_len(slot_count), setting = loader_setting()), loader)
}

# What a loader takes from the session only when it starts.
loader_setting <- function() list(environment_variables(), .libPaths())

# The function that a loader runs: serve_batches() and all that it calls, copied out of our
# namespace, since loading that would load reticulate. The search for those is made only once.
loader_main <- function() {
  if (is.null(the$loader_main)) {
    env <- new.env(parent = baseenv())
    ours <- asNamespace("kerasfleet")
    names <- "serve_batches"
    while (length(names)) {
      values <- mget(names, ours, inherits = TRUE)
      values <- lapply(values, \(x) if (is.function(x)) rlang::set_env(x, env) else x)
      list2env(values, env)
      used <- lapply(Filter(is.function, values), \(fn) outer_names(outer_variables(code_of(fn))))
      names <- setdiff(intersect(unlist(used), c(names(ours), "%||%")), names(env))
    }
    the$loader_main <- env$serve_batches
  }
  the$loader_main
}

# No other user can open a slot at any moment, since its folder is new and private.
new_slot <- function() {
  folder <- tempfile("slot", if (isTRUE(free_shared_memory() > 2^30)) "/dev/shm" else tempdir())
  umask <- Sys.umask("077")
  withr::defer(Sys.umask(umask))
  if (!dir.create(folder, showWarnings = FALSE)) {
    cli::cli_abort("Cannot make the folder {.file {folder}}.", call = NULL)
  }
  withr::defer(unlink(folder, recursive = TRUE))
  path <- file.path(folder, "slot")
  file.create(path)
  processx::conn_create_file(path, read = TRUE, write = TRUE)
}

end_loader <- function(loader) {
  end_child(loader)
  lapply(loader$slots, close)
  loader$slots <- NULL
}

# `update` is from capture_update(). The `first` one of a run replaces all that the loader had.
send_update <- function(loaders, update, first) {
  if (!is.null(update)) {
    message <- as_message(list(update = update, first = first))
    for (loader in loaders) {
      loader$updated <- ask_child(loader, message)
    }
  }
}

# Asks a loader for the batches of a `plan` from batch_planner(). `seed` is that of the run.
send_order <- function(loader, plan, seed, slot) {
  # In the loader, file descriptors 0 to 2 are the standard ones, 3 and 4 are its pipes, and
  # its slots follow.
  fd <- processx::conn_get_fileno(loader$slots[[slot]])
  place <- list(path = paste0("/dev/fd/", 4 + slot), fd = fd)
  ask_child(loader, as_message(list(plan = plan, seed = seed, place = place)))
}

# The results in a loader's answer to an order; see fill_order().
results_of <- function(answer, slot) {
  if (is.null(answer$results_at)) {
    return(answer$results)
  }
  file <- file(paste0("/dev/fd/", processx::conn_get_fileno(slot)), "rb", raw = TRUE)
  on.exit(close(file))
  seek(file, answer$results_at)
  unserialize(file)
}

check_loader_started <- function(loader, timeout) {
  if (!loader$started && loader$starting_for > timeout) {
    abort_loader("A loader did not start within `startup_timeout`.", tempdir())
  }
}

abort_loader <- function(message, folder, call = NULL, parent = NULL) {
  error <- rlang::error_cnd(error_class("loader"), message = message, call = call, parent = parent)
  check_temporary_folder(folder, call, parent = error)
  stop(error)
}
