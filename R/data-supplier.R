# A supplier gives a run the batches of one source: an R generator or a batch_source(). It is
# a list of three functions:
#
# * `open()` starts the processes that it needs, unless it has them.
# * `draw(request)` returns the batch that the core asks for, or NULL at the end of a pass. Its
#   attribute `gives_copies` says that nothing else holds the batch's memory.
# * `close()` ends those processes. It is safe to call without `open()`.
new_supplier <- function(source, control, call = caller_env()) {
  if (!is.function(source) && source$workers > 0) {
    return(pool_supplier(source, control, call = call))
  }
  draw <- if (is.function(source)) {
    function(request) drawn_as_core(source())
  } else {
    drawing_in_session(source)
  }
  list(open = do_nothing, draw = draw, close = do_nothing)
}

# The variables from `setup` are global while a batch is made, as they are in a loader.
drawing_in_session <- function(source) {
  plan <- batch_planner(source)
  provided <- fn <- NULL
  function(request) {
    keeping_random_stream({
      if (is.null(fn)) {
        provided <<- run_setup(source$setup, request$seed)
        fn <<- with_variables(source$fn, provided)
      }
      if (length(provided)) {
        rlang::local_bindings(!!!provided, .env = globalenv())
      }
      make_batch(fn, plan(request))
    })
  }
}

# Answers the core's request `Draw`. The batches are added to the list `drawn$batches` as they
# come, so that an error or an interrupt does not lose them.
draw_into <- function(drawn, draw, request) {
  deadline <- elapsed() + request$seconds
  gives_copies <- isTRUE(attr(draw, "gives_copies"))
  for (count in seq_len(request$count)) {
    batch <- draw(request)
    is_last <- count == request$count || elapsed() > deadline || !can_wait(batch, request$small)
    # A generator that is written in C may fill the same array again.
    drawn$batches[count] <- list(if (is_last || gives_copies) batch else rlang::duplicate(batch))
    if (is_last) {
      break
    }
    request$index <- request$index + request$stride
  }
}

# Whether R can copy a batch cheaply. It cannot copy a Python array, or one in a loader's slot.
can_wait <- function(batch, small) {
  if (!is.list(batch)) {
    return(!is.null(batch) && is.atomic(batch) && length(batch) < small)
  }
  kind <- batch[[".kind"]]
  if (is.null(kind) && all(vapply(batch, is.atomic, TRUE))) {
    return(all(lengths(batch) < small))
  }
  if (identical(kind, "named")) {
    return(can_wait(batch$value, small)) # The array's other fields are small.
  }
  !identical(kind, "slot") && all(vapply(batch, can_wait, TRUE, small))
}

elapsed <- function() proc.time()[["elapsed"]]
