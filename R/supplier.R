# A supplier gives a run the batches of one source: an R generator or a batch_source(). It is
# a list of three functions:
#
# * `open()` starts the processes that it needs, unless it has them.
# * `draw(request)` returns the batch that the core asks for, or NULL at the end of a pass.
# * `close()` ends those processes. It is safe to call without `open()`.
new_supplier <- function(source, control, call = caller_env()) {
  if (is.function(source)) {
    generator_supplier(source)
  } else if (source$workers > 0) {
    pool_supplier(source, control, call = call)
  } else {
    session_supplier(function(request) {
      keeping_random_stream(make_batch(source$fn, batch_spec(request, source$n)))
    })
  }
}

# A supplier that makes its batches in this session.
session_supplier <- function(draw) {
  list(open = do_nothing, draw = draw, close = do_nothing)
}

seconds_per_bundle <- 0.2 # as often as the progress bar moves

# A generator's supplier also has `draw_several(request, drawn)`, which saves crossings between
# R and Python by adding up to `request$count` batches to the list `drawn$batches`. An error
# after the first batch is raised by the next draw.
generator_supplier <- function(generator) {
  held_error <- NULL # It waits for the next draw, so that the batches before it are trained.
  draw <- function(request) {
    if (!is.null(held_error)) {
      stop(held_error)
    }
    drawn_as_core(generator())
  }
  draw_several <- function(request, drawn) {
    deadline <- elapsed() + seconds_per_bundle
    batch <- draw(request)
    drawn$batches <- list(batch)
    tryCatch(
      while ((count <- length(drawn$batches)) < request$count && can_wait(batch)) {
        if (elapsed() > deadline) {
          break
        }
        # A generator that is written in C may fill the same array again.
        drawn$batches[[count]] <- rlang::duplicate(batch)
        batch <- draw(request)
        drawn$batches[count + 1] <- list(batch)
      },
      error = function(condition) held_error <<- condition
    )
  }
  c(session_supplier(draw), draw_several = draw_several)
}

# Whether a batch is cheap to copy, and has no Python array, which R cannot copy.
can_wait <- function(batch) {
  if (is.list(batch)) {
    # The other fields of an array with named columns are small.
    if (identical(batch[[".kind"]], "named")) {
      return(can_wait(batch$value))
    }
    all(vapply(batch, can_wait, TRUE))
  } else {
    !is.null(batch) && is.atomic(batch) && length(batch) <= 2^15
  }
}

elapsed <- function() proc.time()[["elapsed"]]
