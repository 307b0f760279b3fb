# The code that runs inside a loader. The session's side is in loader.R.

# Answers each request, for as long as the session holds its end of the channel.
serve_session <- function() {
  channel <- new_channel(processx::conn_create_fd(3), processx::conn_create_fd(4))
  sink(nullfile())
  answer <- function(request) {
    if (is.null(request$update)) {
      make <- globalenv()$.kerasfleet_make # Absent if the first update has failed.
      return(if (is.null(make)) list() else make(request$spec, request$place))
    }
    tryCatch(list(done = apply_update(request$update)), error = \(cnd) list(error = cnd))
  }
  while (channel$is_open) {
    if (processx::poll(list(channel$input), 60000)[[1]] == "timeout") {
      next
    }
    for (request in channel_receive(channel)) {
      channel_send(channel, as_message(answer(request)))
      while (length(channel$unsent)) {
        channel_flush(channel)
      }
    }
  }
}

# Wraps the `fn` of a batch_source() for a loader. The result is that of keeping_conditions().
batch_maker <- function(fn) {
  function(spec, place) {
    result <- keeping_conditions(make_batch(fn, spec))
    if (is.list(result$value)) {
      # If the slot has no room, the arrays go through the pipe, which is slower.
      result$value <- tryCatch(put_in_slot(result$value, place), condition = \(cnd) result$value)
    }
    result
  }
}

# Replaces each large array by its place in the slot; see the core's batches/leaves.py.
put_in_slot <- function(batch, place) {
  file <- file(place$path, "r+b", raw = TRUE)
  on.exit(close(file))
  seek(file, 0, rw = "write")
  types <- c(double = "float64", integer = "int32", logical = "int32", raw = "uint8")
  put <- function(x) {
    if (is.list(x)) {
      x[] <- lapply(x, put)
      return(x)
    }
    if (length(x) < 2^13 || !typeof(x) %in% names(types)) {
      return(x)
    }
    cell <- list(
      .kind = "slot",
      what = "an array",
      fd = place$fd,
      offset = seek(file, rw = "write"),
      dtype = types[[typeof(x)]],
      shape = as.list(dim(x)),
      logical = is.logical(x)
    )
    attributes(x) <- NULL
    writeBin(x, file)
    flush(file)
    # R does not report a buffered write that finds no room.
    bytes <- length(x) * c(float64 = 8, int32 = 4, uint8 = 1)[[cell$dtype]]
    stopifnot(file.size(place$path) >= cell$offset + bytes)
    cell
  }
  put(batch)
}
