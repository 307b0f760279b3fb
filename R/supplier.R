# A supplier gives a run the batches of one source: an R generator or a batch_source(). It is
# a list of three functions:
#
# * `open()` starts the processes that it needs, if any.
# * `draw(request)` returns the batch that the core asks for, or NULL at the end of a pass.
# * `close()` ends those processes. It is safe to call without `open()`.
new_supplier <- function(source, control, call = caller_env()) {
  if (is.function(source)) {
    session_supplier(function(request) drawn_as_core(source()))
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
