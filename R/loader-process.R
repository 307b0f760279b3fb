# The code that runs inside a loader. The session's side is in loader-handle.R.

serve_batches <- function() {
  sink(nullfile())
  child <- new_child(loader_ways_out)
  when_keras_starts(function() follow_keras_settings(child))
  serve_session(open_session_channel(), function(request) {
    if (is.null(request$update)) fill_order(child, request) else update_loader(child, request)
  })
}

loader_ways_out <- list(
  unsendable = "Make or open it in the `setup` of batch_source(), or use `workers = 0`.",
  missing = "Write its name in `fn`, make it in `setup`, or use `workers = 0`."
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

# Makes an order's batches, up to the first error. Each of the `results` has a `value` or an
# `error`, and its `conditions`. Also returns the `seconds` that this took, and the number of values
# as `size`.
fill_order <- function(child, request) {
  began <- elapsed()
  results <- list()
  conditions <- NULL
  slot <- list2env(c(request$place, offset = 0, size = 0))
  # Handlers cost as much as a small batch does, so one set serves the whole order.
  outcome <- keeping_conditions(note = \(new) conditions <<- c(conditions, list(new)), {
    refusing_guarded(child, {
      fn <- if (child$is_ready) loaders_function(child, request)
      for (number in seq_along(if (child$is_ready) request$plan$indices)) {
        batch <- make_batch(fn, request$plan, number)
        stop_if_guard_was_read(child)
        value <- if (is.list(batch)) put_in_slot(batch, slot) else batch
        results[[number]] <- list(value = value, conditions = conditions)
        conditions <- NULL
      }
    })
  })
  if (!is.null(outcome$error)) {
    results <- c(results, list(list(error = outcome$error, conditions = conditions)))
  }
  answer <- list(seconds = elapsed() - began, size = slot$size)
  answer$is_spent <- !child$is_ready || !is.null(child$roots$setup) || is_spent(child)
  # Many small batches are far quicker through the slot too.
  stored <- if (length(results) > 1) put_in_slot(serialize(results, NULL, xdr = FALSE), slot)
  if (is.list(stored)) c(answer, results_at = stored$offset) else c(answer, list(results = results))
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

# Writes each large array of `x` into the slot, from its `offset` on, and replaces the array by its
# place there; see the core's batches/leaves.py. The slot's `size` counts all values.
put_in_slot <- function(x, slot) {
  if (is.list(x)) {
    x[] <- lapply(x, put_in_slot, slot)
    return(x)
  }
  slot$size <- slot$size + length(x)
  if (length(x) < 2^13 || !typeof(x) %in% names(slot_types)) {
    return(x)
  }
  offset <- slot$offset
  # If the slot has no room, the array goes through the pipe, which is slower.
  end <- tryCatch(write_array(x, slot$path, offset), condition = do_nothing)
  if (is.null(end)) {
    return(x)
  }
  slot$offset <- 64 * ceiling(end / 64)
  list(
    .kind = "slot",
    what = "an array",
    fd = slot$fd,
    offset = offset,
    dtype = slot_types[[typeof(x)]],
    shape = as.list(dim(x)),
    logical = is.logical(x)
  )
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
