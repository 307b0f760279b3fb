# The code that runs inside a loader. The session's side is in loader.R.

# Answers each request, for as long as the session holds its end of the channel.
serve_session <- function() {
  channel <- new_channel(processx::conn_create_fd(3), processx::conn_create_fd(4))
  sink(nullfile())
  child <- new_child(loader_ways_out)
  when_keras_starts(function() follow_keras_settings(child))
  while (channel$is_open) {
    if (processx::poll(list(channel$input), 60000)[[1]] == "timeout") {
      next
    }
    for (request in channel_receive(channel)) {
      answer <- if (is.null(request$update)) fill_order else update_loader
      channel_send(channel, as_message(answer(child, request)))
      while (length(channel$unsent)) {
        channel_flush(channel)
      }
    }
  }
}

loader_ways_out <- list(
  unsendable = "Make or open it in the `setup` of batch_source(), or use `workers = 0`.",
  missing = "Write its name in `fn`, make it in the `setup` of batch_source(), or use `workers = 0`."
)

update_loader <- function(child, request) {
  update <- function() {
    if (request$first && !is.null(child$baseline)) {
      restore_baseline(child)
      child$state <- child$first_state
      lapply(as.list(child$copies), function(env) rm(list = names(env), envir = env))
      child$copies <- new_child(NULL)$copies
      child$roots <- child$copies$roots
    }
    apply_update(child, request$update)
    enter_state(child)
    if (has_python() && !is.null(reticulate::import("sys")$modules[["keras"]])) {
      follow_keras_settings(child)
    }
    if (request$first) {
      note_baseline(child)
      child$first_state <- child$state
    }
    child$is_ready <- TRUE
  }
  tryCatch(list(done = update()), error = function(error) {
    child$is_ready <- FALSE
    list(error = error, is_spent = TRUE)
  })
}

follow_keras_settings <- function(child) {
  module <- "kerasfleet.bridge.keras_settings"
  if (!is.null(child$state$keras)) {
    reticulate::import_from_path(module, child$state$python_folder)$follow(child$state$keras)
  }
}

# Makes an order's batches, up to the first error. Each of the `results` is from keeping_conditions().
# Also returns the `seconds` that this took, and the number of values as `size`.
fill_order <- function(child, request) {
  began <- elapsed()
  results <- list()
  offset <- size <- 0
  for (number in seq_along(if (child$is_ready) request$plan$indices)) {
    result <- keeping_conditions(refusing_guarded({
      make_batch(loaders_function(child, request), request$plan, number)
    }))
    stored <- put_in_slot(result$value, request$place, offset)
    result$value <- stored$batch
    offset <- stored$offset
    size <- size + stored$size
    results[[number]] <- result
    if (!is.null(result$error)) {
      break
    }
  }
  is_spent <- !child$is_ready || !is.null(child$roots$setup) || is_spent(child)
  list(results = results, seconds = elapsed() - began, size = size, is_spent = is_spent)
}

# The `fn` of the batch_source(), once its `setup` has run.
loaders_function <- function(child, request) {
  if (is.null(child$provided) && !is.null(child$roots$setup)) {
    use_random_kinds(request$plan$kinds)
    child$provided <- run_setup(child$roots$setup, request$seed)
    provide_variables(child)
  }
  with_variables(child$roots$fn, child$provided)
}

# Writes each large array of a batch into the slot, from `offset` on, and replaces it by its place
# there; see the core's batches/leaves.py. Returns the `batch`, the `offset` after it, and the number
# of its values as `size`.
put_in_slot <- function(batch, place, offset) {
  size <- 0
  put <- function(x) {
    if (is.list(x)) {
      x[] <- lapply(x, put)
      return(x)
    }
    size <<- size + length(x)
    if (length(x) < 2^13 || !typeof(x) %in% names(slot_types)) {
      return(x)
    }
    # If the slot has no room, the array goes through the pipe, which is slower.
    end <- tryCatch(write_array(x, place$path, offset), condition = do_nothing)
    if (is.null(end)) {
      return(x)
    }
    on.exit(offset <<- 64 * ceiling(end / 64))
    list(
      .kind = "slot",
      what = "an array",
      fd = place$fd,
      offset = offset,
      dtype = slot_types[[typeof(x)]],
      shape = as.list(dim(x)),
      logical = is.logical(x)
    )
  }
  list(batch = if (is.list(batch)) put(batch) else batch, offset = offset, size = size)
}

slot_types <- c(double = "float64", integer = "int32", logical = "int32", raw = "uint8")

# Returns the offset after the array.
write_array <- function(x, path, offset) {
  file <- file(path, "r+b", raw = TRUE)
  on.exit(close(file))
  seek(file, offset, rw = "write")
  attributes(x) <- NULL
  writeBin(x, file)
  flush(file)
  end <- offset + length(x) * c(double = 8, integer = 4, logical = 4, raw = 1)[[typeof(x)]]
  stopifnot(file.size(path) >= end) # R does not report a buffered write that finds no room.
  end
}
