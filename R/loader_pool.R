# A supplier (see supplier.R) whose loaders make batches ahead of time.
#
# An order is a batch that a loader has been asked for. `pool$orders` are those not yet handed to
# the core, oldest first. Nothing is ordered past the end of a pass, so each pass sees the
# session's variables as they are at its start.
pool_supplier <- function(source, control, call = caller_env()) {
  pool <- new.env(parent = emptyenv())
  pool$make <- batch_maker(source$fn)
  pool$call <- call
  update_capture(pool) # Refuses what cannot be sent, before any process starts.
  pool$timeout <- control$startup_timeout
  fleet <- current_fleet()
  pool$folder <- fleet$folder %||% tempfile("loaders")
  pool$loaders <- pool$orders <- list()
  list(
    open = function() {
      for (i in setdiff(seq_len(min(source$workers, source$n)), seq_along(pool$loaders))) {
        pool$loaders[[i]] <- take_idle_loader(fleet) %||%
          start_loader(pool$folder, orders_per_loader, call)
      }
    },
    draw = function(request) draw_from_pool(pool, request, source$n),
    close = function() {
      lapply(pool$loaders, hand_back_loader, fleet)
      pool$loaders <- list()
      if (is.null(fleet)) unlink(pool$folder, recursive = TRUE)
    }
  )
}

orders_per_loader <- 2
tries_per_batch <- 3

update_capture <- function(pool) {
  pool$capture <- capture_function(pool$make, ".kerasfleet_make", pool$capture, \(name, what) {
    abort_argument(
      c(
        "{.arg fn} refers to {.var {name}}, which holds {what} and cannot be sent to a loader.",
        i = "Make or open it inside {.arg fn}, or use {.code workers = 0}."
      ),
      call = pool$call
    )
  })
}

draw_from_pool <- function(pool, request, n) {
  # The core has copied the last batch by now, so its slot can be used again.
  suspendInterrupts(free_last_slot(pool))
  wanted <- batch_spec(request, n)
  if (!length(pool$orders) || !identical(pool$orders[[1]]$spec, wanted)) {
    begin_pass(pool, request)
  }
  suspendInterrupts(order_ahead(pool, request, n))
  result <- take_order(pool)
  signal_again(result$conditions)
  if (!is.null(result$error)) {
    check_temporary_folder(pool$folder, parent = result$error)
    stop(result$error)
  }
  result$value
}

begin_pass <- function(pool, request) {
  while (length(pool$orders)) {
    take_order(pool) # Discards what was ordered for a pass that a callback has cut short.
    free_last_slot(pool)
  }
  update_capture(pool)
  suspendInterrupts({
    send_update(pool$loaders, capture_update(pool$sent, pool$capture))
    pool$sent <- pool$capture
  })
  pool$next_index <- request$index
}

# Orders the pass's next batches, until every slot is in use.
order_ahead <- function(pool, request, n) {
  while (pool$next_index <= request$last) {
    free <- vapply(pool$loaders, function(loader) length(loader$free), 0L)
    if (!any(free > 0)) {
      break
    }
    order <- new.env(parent = emptyenv())
    order$loader <- pool$loaders[[which.max(free)]]
    order$slot <- order$loader$free[[1]]
    order$loader$free <- order$loader$free[-1]
    request$index <- pool$next_index
    order$spec <- batch_spec(request, n)
    order$tries <- 1
    order$answer <- send_order(order$loader, order$spec, order$slot)
    pool$orders <- c(pool$orders, order)
    pool$next_index <- pool$next_index + request$stride
  }
}

free_last_slot <- function(pool) {
  order <- pool$last
  if (!is.null(order)) {
    order$loader$free <- c(order$loader$free, order$slot)
    pool$last <- NULL
  }
}

# Waits for the oldest order and returns its answer, replacing its loader if that is lost. The
# core sees only a draw that takes long, as with a slow generator.
take_order <- function(pool) {
  order <- pool$orders[[1]]
  poll_loaders(pool$loaders, 0)
  while (is.null(order$answer$value)) {
    if (is_reachable(order$loader)) {
      poll_loaders(pool$loaders, 20)
      Sys.sleep(0) # Lets R notice Ctrl-C.
      watch_processes(pool, pool$loaders)
      check_loader_started(order$loader, pool$timeout)
    } else {
      suspendInterrupts(replace_loader(pool, order))
    }
  }
  problem <- order$loader$setup$value$error
  if (!is.null(problem)) {
    abort_loader("A loader could not be set up.", pool$folder, parent = problem)
  }
  pool$orders <- pool$orders[-1]
  pool$last <- order
  order$answer$value
}

replace_loader <- function(pool, order) {
  old <- order$loader
  ending <- describe_lost_process(old)
  if (order$tries == tries_per_batch) {
    text <- sprintf("%d loaders died or froze on it. The last %s", order$tries, ending)
    abort_loader(text, pool$folder)
  }
  order$tries <- order$tries + 1
  end_loader(old)
  loader <- start_loader(pool$folder, orders_per_loader, call = NULL)
  pool$loaders[[Position(function(other) identical(other, old), pool$loaders)]] <- loader
  loader$free <- old$free
  send_update(list(loader), capture_update(NULL, pool$sent))
  for (lost in Filter(function(other) identical(other$loader, old), pool$orders)) {
    lost$loader <- loader
    lost$answer <- send_order(loader, lost$spec, lost$slot)
  }
  text <- sprintf("Replacing a loader of the batch_source(), which %s", ending)
  signal_notice(list(what = "message", kind = "worker", text = text))
}
