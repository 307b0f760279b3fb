# The session's side of a loader: one R process that makes the batches of a batch_source().
#
# A loader answers requests in order, and `awaited` are the answers still to come. It passes a
# batch's large arrays through a slot: a temporary file that both processes hold open, and that
# is deleted at once so that it cannot be left behind. `free` numbers the slots not in use.
# One that `is_spent` cannot be cleaned for another run.
start_loader <- function(folder, slot_count, call) {
  dir.create(folder, showWarnings = FALSE, recursive = TRUE)
  check_temporary_folder(folder, call)
  loader <- new.env(parent = emptyenv())
  loader$free <- seq_len(slot_count)
  loader$awaited <- list()
  loader$setting <- loader_setting()
  loader$started <- loader$is_spent <- FALSE
  loader$starting_for <- loader$frozen_for <- 0
  tryCatch(launch_loader(loader, folder, slot_count), error = function(condition) {
    end_loader(loader)
    abort_loader("A loader could not be started.", folder, call, parent = condition)
  })
  loader
}

# What a loader takes from the session only when it starts.
loader_setting <- function() list(environment_variables(), .libPaths())

launch_loader <- function(loader, folder, slot_count) {
  loader$slots <- replicate(slot_count, new_slot(), simplify = FALSE)
  # The first end of a pair is for writing. Only the loader's writes may block, so that a
  # frozen loader cannot hold up the session.
  requests <- processx::conn_create_pipepair(nonblocking = c(TRUE, TRUE))
  answers <- processx::conn_create_pipepair(nonblocking = c(FALSE, TRUE))
  loader$channel <- new_channel(answers[[2]], requests[[1]])
  loader_ends <- list(requests[[2]], answers[[1]])
  on.exit(lapply(loader_ends, close))
  main <- tempfile("main", folder)
  saveRDS(loader_main(), main, compress = FALSE)
  loader$process <- start_r(
    "readRDS(commandArgs(TRUE))()",
    normalizePath(main),
    folder,
    connections = c(loader_ends, loader$slots)
  )
}

# The function that a loader runs: serve_session() and all that it calls, copied out of our
# namespace, since loading that would load reticulate. The search for those is made only once.
loader_main <- function() {
  if (is.null(the$loader_main)) {
    env <- new.env(parent = baseenv())
    ours <- asNamespace("kerasfleet")
    names <- "serve_session"
    while (length(names)) {
      values <- mget(names, ours, inherits = TRUE)
      values <- lapply(values, \(x) if (is.function(x)) rlang::set_env(x, env) else x)
      list2env(values, env)
      used <- lapply(Filter(is.function, values), \(fn) outer_names(outer_variables(code_of(fn))))
      names <- setdiff(intersect(unlist(used), c(names(ours), "%||%")), names(env))
    }
    the$loader_main <- env$serve_session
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
  if (!is.null(loader$process)) {
    end_r(loader$process)
  }
  if (!is.null(loader$channel)) {
    close(loader$channel$input)
    close(loader$channel$output)
  }
  lapply(loader$slots, close)
  loader$process <- loader$slots <- loader$channel <- NULL
}

# Returns an environment, in which poll_loaders() will put the answer as `value`.
ask_loader <- function(loader, message) {
  answer <- new.env(parent = emptyenv())
  loader$awaited <- c(loader$awaited, answer)
  channel_send(loader$channel, message)
  answer
}

# `update` is from capture_update(). The `first` one of a run replaces all that the loader had.
send_update <- function(loaders, update, first) {
  if (!is.null(update)) {
    message <- as_message(list(update = update, first = first))
    for (loader in loaders) {
      loader$updated <- ask_loader(loader, message)
    }
  }
}

# Asks a loader for the batches of a `plan` from batch_planner(). `seed` is that of the run.
send_order <- function(loader, plan, seed, slot) {
  # In the loader, file descriptors 0 to 2 are the standard ones, 3 and 4 are its pipes, and
  # its slots follow.
  fd <- processx::conn_get_fileno(loader$slots[[slot]])
  place <- list(path = paste0("/dev/fd/", 4 + slot), fd = fd)
  ask_loader(loader, as_message(list(plan = plan, seed = seed, place = place)))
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

# Writes the requests that are waiting to be sent, and takes the answers that come within
# `milliseconds`.
poll_loaders <- function(loaders, milliseconds) {
  loaders <- Filter(function(loader) loader$channel$is_open, loaders)
  for (loader in loaders) {
    if (length(loader$channel$unsent)) {
      suspendInterrupts(channel_flush(loader$channel))
      milliseconds <- min(milliseconds, 1) # poll() cannot wait for room to write.
    }
  }
  states <- processx::poll(lapply(loaders, function(loader) loader$channel$input), milliseconds)
  for (loader in loaders[unlist(states) == "ready"]) {
    suspendInterrupts(take_answers(loader))
  }
}

take_answers <- function(loader) {
  for (value in channel_receive(loader$channel)) {
    answer <- loader$awaited[[1]]
    answer$value <- value
    loader$awaited <- loader$awaited[-1]
    loader$started <- TRUE
    loader$is_spent <- loader$is_spent || isTRUE(value$is_spent)
  }
}

is_reachable <- function(loader) {
  loader$channel$is_open && loader$process$is_alive() && !is_frozen(loader)
}
