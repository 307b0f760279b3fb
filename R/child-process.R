# The session's side of a *child*: an R process that answers requests in order. A loader, a runner
# of fleet_map() and the process of fleet_doctor() are all children. callr's r_session does not
# serve: it takes one call at a time, through files, and a loader needs its next order in advance.
#
# `awaited` has the answers that are still to come, and `note` the child's latest note. A child has
# `started` once it has sent anything. It `is_spent` once an answer has said that it cannot be
# cleaned for other work.

# The child calls `main()`, which is to call serve_session(). It gets the `connections` as file
# descriptors from 5 on. Its `output` goes to a "file" in `folder`, or to take_output(): with its
# two streams "apart", or "joined" in the order in which they were written.
start_child <- function(main, folder, env = NULL, connections = NULL, output = "file") {
  child <- rlang::new_environment(list(awaited = list(), started = FALSE, is_spent = FALSE))
  child$starting_for <- child$frozen_for <- 0
  child$watched_at <- elapsed()
  # The first end of each pair is for reading, since on Windows the second can only be written.
  # Only the child's writes are to block, so that a frozen child cannot hold up the session.
  requests <- processx::conn_create_pipepair(nonblocking = c(TRUE, TRUE))
  answers <- processx::conn_create_pipepair(nonblocking = c(TRUE, FALSE))
  child$channel <- new_channel(answers[[1]], requests[[2]])
  its_ends <- list(requests[[1]], answers[[2]])
  on.exit({
    lapply(its_ends, close)
    if (is.null(child$process)) end_child(child)
  })
  file <- tempfile("main", folder)
  saveRDS(main, file, compress = FALSE)
  child$process <- start_r(
    "readRDS(commandArgs(TRUE))()",
    normalizePath(file),
    folder,
    env,
    connections = c(its_ends, connections),
    stdout = if (output == "file") tempfile("log", folder) else "|",
    stderr = if (output == "apart") "|" else "2>&1"
  )
  child$pipes <- c(
    if (output != "file") list(stdout = child$process$get_output_connection()),
    if (output == "apart") list(stderr = child$process$get_error_connection())
  )
  child
}

# A launcher gets some seconds to end by itself, since one that is killed keeps its Slurm job.
end_child <- function(child, has_launcher = FALSE) {
  if (!is.null(child$process)) {
    end_r(child$process, grace = if (has_launcher) 3 else 0)
  }
  if (!is.null(child$channel)) {
    lapply(c(list(child$channel$input, child$channel$output), child$pipes), close)
  }
  child$process <- child$channel <- child$pipes <- NULL
}

# `message` is from as_message(). Returns an environment, in which poll_children() will put the
# answer as `value`.
ask_child <- function(child, message) {
  answer <- new.env(parent = emptyenv())
  child$awaited <- c(child$awaited, answer)
  channel_send(child$channel, message)
  answer
}

# Writes the requests that are waiting to be sent, and takes the answers that come within
# `milliseconds`. Output that a child keeps ends the wait too.
poll_children <- function(children, milliseconds) {
  children <- Filter(function(child) child$channel$is_open, children)
  for (child in children) {
    if (milliseconds > 0) {
      watch_child(child)
    }
    if (length(child$channel$unsent)) {
      suspendInterrupts(channel_flush(child$channel))
      milliseconds <- min(milliseconds, 1) # poll() cannot wait for room to write.
    }
  }
  inputs <- lapply(children, function(child) child$channel$input)
  pipes <- unlist(lapply(children, function(child) child$pipes), recursive = FALSE)
  states <- unlist(processx::poll(c(inputs, pipes), milliseconds))
  for (child in children[states[seq_along(children)] == "ready"]) {
    suspendInterrupts(take_messages(child))
  }
}

take_messages <- function(child) {
  for (bytes in channel_receive(child$channel)) {
    message <- unserialize(bytes)
    child$started <- TRUE
    child$note <- message$note
    if (!is.null(message$answer)) {
      awaited <- child$awaited[[1]]
      awaited$value <- message$answer
      child$awaited <- child$awaited[-1]
      child$is_spent <- child$is_spent || isTRUE(message$answer$is_spent)
    }
  }
}

is_reachable <- function(child) {
  child$channel$is_open && child$process$is_alive() && !is_frozen(child)
}

# The bytes that a child has printed to each stream since the last call. A child that prints without
# a pause cannot keep this from returning.
take_output <- function(child) {
  output <- lapply(child$pipes, function(pipe) {
    pieces <- list(processx::conn_read_bytes(pipe))
    while (length(pieces) < 256 && length(pieces[[length(pieces)]])) {
      pieces[[length(pieces) + 1]] <- processx::conn_read_bytes(pipe)
    }
    bytes <- unlist(pieces)
    bytes[bytes != as.raw(0)]
  })
  if (sum(lengths(output))) {
    child$last_output <- utils::tail(c(child$last_output, output$stdout, output$stderr), 4000)
  }
  output
}

# Completes "The process ...", and adds the last lines that the child has printed.
describe_lost_child <- function(child, lines = 10, separator = "\n") {
  if (is_frozen(child)) {
    return(sprintf("was frozen for %g s, by a signal or a debugger", seconds_until_frozen))
  }
  child$process$wait(1000)
  paste(c(describe_exit(child$process), last_lines(child, lines)), collapse = separator)
}

last_lines <- function(child, count) {
  log <- child$process$get_output_file()
  lines <- if (!is.null(child$pipes)) {
    strsplit(iconv(rawToChar(as.raw(child$last_output)), to = "UTF-8", sub = "?"), "\n")[[1]]
  } else if (file.exists(log)) {
    readLines(log, warn = FALSE)
  }
  utils::tail(Filter(nzchar, trimws(lines)), count)
}
