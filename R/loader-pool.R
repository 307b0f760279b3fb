# A supplier (see data-supplier.R) whose loaders make batches ahead of time.
#
# An order is a run of batches that one loader has been asked for, by their `places` in the pass.
# `pool$orders` are those not yet begun on, oldest first. `pool$current` is the one whose `results`
# are being handed to the core. Nothing is ordered past the end of a pass, so each pass sees the
# session's variables as they are at its start.
pool_supplier <- function(source, control, call = caller_env()) {
  pool <- new.env(parent = emptyenv())
  pool$source <- source
  pool$plan <- batch_planner(source)
  pool$timeout <- control$startup_timeout
  pool$batches_per_order <- 1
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
    draw = structure(function(request) draw_from_pool(pool, request), gives_copies = TRUE),
    close = function() {
      lapply(pool$loaders, hand_back_loader, fleet)
      pool$loaders <- list()
      if (is.null(fleet)) unlink(pool$folder, recursive = TRUE)
    }
  )
}

orders_per_loader <- 2
tries_per_batch <- 3

# An order grows for as long as its batches are quick and small, since each order costs a message.
order_limits <- list(batches = 256, seconds = 0.02, values = 2^18)

draw_from_pool <- function(pool, request) {
  pass <- request[c("name", "seed", "epoch", "stride")]
  if (!identical(pass, pool$pass) || !isTRUE(request$index == pool$expected)) {
    begin_pass(pool, request, pass)
  }
  pool$expected <- NULL # If this draw is broken off, the next one starts afresh.
  if (!length(pool$current$results)) {
    await_results(pool, request)
  }
  order <- pool$current
  result <- order$results[[1]]
  order$results <- order$results[-1]
  order$places <- order$places[-1]
  signal_again(result$conditions)
  if (!is.null(result$error)) {
    check_temporary_folder(pool$folder, parent = result$error)
    stop(result$error)
  }
  if (request$index + request$stride <= request$last) {
    pool$expected <- request$index + request$stride
  }
  result$value
}

begin_pass <- function(pool, request, pass) {
  pool$expected <- NULL
  release_current(pool)
  while (length(pool$orders)) {
    take_order(pool) # Discards what was ordered for a pass that a callback has cut short.
    release_current(pool)
  }
  roots <- list(fn = pool$source$fn, setup = pool$source$setup)
  capture <- capture_state(capture_code(roots, previous = pool$sent), lean = TRUE)
  suspendInterrupts({
    send_update(pool$loaders, capture_update(pool$sent, capture), first = is.null(pool$sent))
    pool$sent <- capture
    pool$pass <- pass
    pool$next_place <- request$index
  })
}

# The core has copied the last batch by now, so its slot can be used again.
await_results <- function(pool, request) {
  suspendInterrupts({
    order <- pool$current
    if (length(order$places)) {
      pool$orders <- c(order, pool$orders)
      pool$current <- NULL
      order$tries <- 1
      place_order(pool, order)
    }
    release_current(pool)
    order_ahead(pool, request)
  })
  take_order(pool)
}

release_current <- function(pool) {
  order <- pool$current
  if (!is.null(order)) {
    suspendInterrupts({
      order$loader$free <- c(order$loader$free, order$slot)
      pool$current <- NULL
    })
  }
}

# Orders the pass's next batches, until every slot is in use.
order_ahead <- function(pool, request) {
  while (pool$next_place <= request$last) {
    free <- vapply(pool$loaders, function(loader) length(loader$free), 0L)
    if (!any(free > 0)) {
      break
    }
    left <- (request$last - pool$next_place) %/% request$stride + 1
    count <- min(pool$batches_per_order, ceiling(left / length(pool$loaders)))
    order <- new.env(parent = emptyenv())
    order$loader <- pool$loaders[[which.max(free)]]
    order$slot <- order$loader$free[[1]]
    order$loader$free <- order$loader$free[-1]
    order$places <- pool$next_place + request$stride * (seq_len(count) - 1L)
    order$tries <- 1
    place_order(pool, order)
    pool$orders <- c(pool$orders, order)
    pool$next_place <- order$places[[count]] + request$stride
  }
}

# Once an order has lost a loader, its batches are asked for one at a time. So the batch that ends
# loaders is found, and those before it are kept.
place_order <- function(pool, order) {
  places <- if (isTRUE(order$has_lost_loader)) order$places[[1]] else order$places
  order$answer <- send_order(order$loader, pool$plan(pool$pass, places), pool$pass$seed, order$slot)
}

# Waits for the oldest order and makes it the current one, replacing its loader if that is lost.
# The core sees only a draw that takes long, as with a slow generator.
take_order <- function(pool) {
  order <- pool$orders[[1]]
  poll_children(pool$loaders, 0)
  while (is.null(order$answer$value)) {
    if (is_reachable(order$loader)) {
      poll_children(pool$loaders, 20)
      Sys.sleep(0) # Lets R notice Ctrl-C.
      check_loader_started(order$loader, pool$timeout)
    } else {
      suspendInterrupts(replace_loader(pool, order))
    }
  }
  problem <- order$loader$updated$value$error
  if (!is.null(problem)) {
    abort_loader("A loader could not be set up.", pool$folder, parent = problem)
  }
  suspendInterrupts({
    answer <- order$answer$value
    order$results <- results_of(answer, order$loader$slots[[order$slot]])
    pool$orders <- pool$orders[-1]
    pool$current <- order
    count <- length(order$results)
    room <- count * min(order_limits$seconds / answer$seconds, order_limits$values / answer$size)
    pool$batches_per_order <- max(1, min(floor(room), 4 * count, order_limits$batches))
  })
}

replace_loader <- function(pool, order) {
  old <- order$loader
  ending <- describe_lost_child(old)
  if (order$tries == tries_per_batch) {
    text <- sprintf("%d loaders died or froze on it. The last %s", order$tries, ending)
    abort_loader(text, pool$folder)
  }
  order$tries <- order$tries + 1
  order$has_lost_loader <- TRUE
  end_loader(old)
  loader <- start_loader(pool$folder, orders_per_loader, call = NULL)
  pool$loaders[[Position(function(other) identical(other, old), pool$loaders)]] <- loader
  loader$free <- old$free
  send_update(list(loader), capture_update(NULL, pool$sent), first = TRUE)
  for (lost in Filter(function(other) identical(other$loader, old), pool$orders)) {
    lost$loader <- loader
    place_order(pool, lost)
  }
  text <- sprintf("Replacing a loader of the batch_source(), which %s", ending)
  signal_notice(list(what = "message", kind = "worker", text = text))
}
