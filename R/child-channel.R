# Messages between two R processes, over a pipe in each direction. Each message is its
# size, then its serialized value. Neither a frozen peer nor a large message holds up the
# sender: what the pipe does not take waits in `unsent`.
#
# mirai is not used for this. In a fork of a process that has used it, as by mclapply(),
# the next garbage collection aborts with "nng is not fork-reentrant safe".
new_channel <- function(input, output) {
  channel <- new.env(parent = emptyenv())
  channel$input <- input
  channel$output <- output
  channel$unsent <- channel$pieces <- list()
  channel$sent <- channel$received <- 0
  channel$is_open <- TRUE
  channel
}

as_message <- function(value) {
  bytes <- serialize(value, NULL, xdr = FALSE)
  c(writeBin(as.double(length(bytes)), raw()), bytes)
}

channel_send <- function(channel, message) {
  channel$unsent <- c(channel$unsent, list(message))
  channel_flush(channel)
}

# Writes as much as the pipe takes.
channel_flush <- function(channel) {
  while (length(channel$unsent)) {
    message <- channel$unsent[[1]]
    piece <- message[(channel$sent + 1):min(channel$sent + 2^16, length(message))]
    left <- tryCatch(processx::conn_write(channel$output, piece), error = function(cnd) NULL)
    if (is.null(left)) {
      channel$unsent <- list()
      channel$is_open <- FALSE
      break
    }
    channel$sent <- channel$sent + length(piece) - length(left)
    if (channel$sent == length(message)) {
      channel$unsent <- channel$unsent[-1]
      channel$sent <- 0
    }
    if (length(left)) break
  }
}

# Reads once from a pipe that is ready. Returns the messages that this completes, each as bytes for
# unserialize(), since to unserialize a value can load packages.
channel_receive <- function(channel) {
  piece <- tryCatch(processx::conn_read_bytes(channel$input), error = function(cnd) NULL)
  if (!length(piece)) {
    channel$is_open <- !is.null(piece) && processx::conn_is_incomplete(channel$input)
    return(list())
  }
  channel$pieces[[length(channel$pieces) + 1]] <- piece
  channel$received <- channel$received + length(piece)
  messages <- list()
  while (channel$received >= max(8, channel$size)) {
    bytes <- unlist(channel$pieces)
    if (is.null(channel$size)) {
      size <- readBin(bytes, "double")
      used <- 8
    } else {
      size <- NULL
      used <- channel$size
      messages <- c(messages, list(bytes))
    }
    channel$size <- size
    channel$received <- length(bytes) - used
    channel$pieces <- list(bytes[used + seq_len(channel$received)])
  }
  messages
}

# In a child (see child-process.R), its channel to the session.
open_session_channel <- function() {
  new_channel(processx::conn_create_fd(3), processx::conn_create_fd(4))
}

# Sends `answer(request)` for each request, for as long as the session holds its end.
serve_session <- function(channel, answer) {
  waiting <- list()
  while (channel$is_open) {
    if (length(waiting)) {
      request <- unserialize(waiting[[1]])
      waiting <- waiting[-1]
      tell_session(channel, list(answer = answer(request)))
    } else if (processx::poll(list(channel$input), 60000)[[1]] != "timeout") {
      waiting <- channel_receive(channel)
    }
  }
}

# A `message` has either the `answer` to a request, or a `note` on the work in hand.
tell_session <- function(channel, message) {
  channel_send(channel, as_message(message))
  while (length(channel$unsent)) {
    channel_flush(channel)
  }
}
