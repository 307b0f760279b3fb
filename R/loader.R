# The session's side of a loader: one R process that makes the batches of a batch_source().
#
# It answers requests in order; `awaited` are the answers still to come. Each of its
# `slots` is a file with no name that holds one batch's large arrays.
start_loader <- function(folder, depth, call) {
  dir.create(folder, showWarnings = FALSE, recursive = TRUE)
  check_temporary_folder(folder, call)
  loader <- new.env(parent = emptyenv())
  loader$free <- seq_len(depth)
  loader$awaited <- list()
  loader$arrived <- FALSE
  loader$starting_for <- loader$frozen_for <- 0
  tryCatch(launch_loader(loader, folder, depth), error = function(condition) {
    end_loader(loader)
    abort_loader("A loader could not be started.", folder, call, parent = condition)
  })
  loader
}

launch_loader <- function(loader, folder, depth) {
  if (.Platform$OS.type == "unix") {
    loader$slots <- replicate(depth, new_slot(), simplify = FALSE)
  }
  # The first end of a pair is for writing. Only the loader's writes may wait.
  requests <- processx::conn_create_pipepair(nonblocking = c(TRUE, TRUE))
  answers <- processx::conn_create_pipepair(nonblocking = c(FALSE, TRUE))
  loader$channel <- new_channel(answers[[2]], requests[[1]])
  its_ends <- list(requests[[2]], answers[[1]])
  on.exit(lapply(its_ends, close))
  main <- tempfile("main", folder)
  saveRDS(loader_main(), main, compress = FALSE)
  loader$process <- start_r(
    "readRDS(commandArgs(TRUE))()",
    normalizePath(main),
    folder,
    connections = c(its_ends, loader$slots)
  )
}

# serve_session() and what it calls, apart from our namespace, which would load reticulate.
loader_main <- function() {
  env <- new.env(parent = baseenv())
  channel <- c("new_channel", "as_message", "channel_send", "channel_flush", "channel_receive")
  for (name in c("serve_session", "apply_update", channel)) {
    env[[name]] <- rlang::set_env(get(name), env)
  }
  env$serve_session
}

new_slot <- function() {
  path <- tempfile("slot", if (isTRUE(free_shared_memory() > 2^30)) "/dev/shm" else tempdir())
  file.create(path)
  on.exit(unlink(path))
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

# Returns an environment, in which exchange() will put the answer as `value`.
ask_loader <- function(loader, message) {
  answer <- new.env(parent = emptyenv())
  loader$awaited <- c(loader$awaited, answer)
  channel_send(loader$channel, message)
  answer
}

send_update <- function(loaders, update) {
  if (!is.null(update)) {
    message <- as_message(list(update = update))
    for (loader in loaders) {
      loader$setup <- ask_loader(loader, message)
    }
  }
}

send_order <- function(loader, order, slot) {
  # A process's slots follow its three standard connections and its two pipes.
  place <- if (length(loader$slots)) {
    list(path = paste0("/dev/fd/", 4 + slot), fd = processx::conn_get_fileno(loader$slots[[slot]]))
  }
  ask_loader(loader, as_message(list(order = order, place = place)))
}

# Sends what is unsent, and takes the answers that come within `milliseconds`.
exchange <- function(loaders, milliseconds) {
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
    loader$arrived <- TRUE
  }
}

is_reachable <- function(loader) {
  loader$channel$is_open && loader$process$is_alive() && !is_frozen(loader)
}
