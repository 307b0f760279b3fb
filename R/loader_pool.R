# A drawer that has loaders make the coming batches of a pass, and hands them over in order.
#
# `pool$jobs` are the batches under way, oldest first. Nothing is ordered past the
# end of a pass, so each pass sees the session's variables as they are at its start.
pool_drawer <- function(source, control, call) {
  rlang::check_installed("globals", "for `workers` in `batch_source()`.", call = call)
  pool <- new.env(parent = emptyenv())
  pool$job <- loader_job(source$fn)
  pool$call <- call
  update_capture(pool) # Refuses what cannot be sent, before any process starts.
  pool$timeout <- control$startup_timeout
  pool$folder <- tempfile("loaders")
  pool$loaders <- pool$jobs <- list()
  list(
    open = function() {
      for (i in seq_len(min(source$workers, source$n))) {
        pool$loaders[[i]] <- start_loader(pool$folder, jobs_per_loader, call)
      }
    },
    draw = function(request) draw_from_pool(pool, request, source$n),
    close = function() {
      lapply(pool$loaders, end_loader)
      unlink(pool$folder, recursive = TRUE)
    }
  )
}

jobs_per_loader <- 2
tries_per_batch <- 3

update_capture <- function(pool) {
  pool$capture <- capture_function(pool$job, ".kerasfleet_job", pool$capture, pool$call)
}

draw_from_pool <- function(pool, request, n) {
  # The core has copied the last batch by now, so its slot can be used again.
  suspendInterrupts(release_last(pool))
  wanted <- batch_order(request, n)
  if (!length(pool$jobs) || !identical(pool$jobs[[1]]$order, wanted)) {
    begin_pass(pool, request)
  }
  suspendInterrupts(order_ahead(pool, request, n))
  result <- take_job(pool)
  for (condition in result$said) {
    if (inherits(condition, "warning")) warning(condition) else message(condition)
  }
  if (!is.null(result$error)) {
    check_temporary_folder(pool$folder, parent = result$error)
    stop(result$error)
  }
  result$batch
}

begin_pass <- function(pool, request) {
  while (length(pool$jobs)) {
    take_job(pool) # left over from a pass that a callback has cut short
    release_last(pool)
  }
  update_capture(pool)
  suspendInterrupts({
    send_update(pool$loaders, capture_update(pool$sent, pool$capture))
    pool$sent <- pool$capture
  })
  pool$next_index <- request$index
}

order_ahead <- function(pool, request, n) {
  while (pool$next_index <= request$last) {
    free <- vapply(pool$loaders, function(loader) length(loader$free), 0L)
    if (!any(free > 0)) {
      break
    }
    job <- new.env(parent = emptyenv())
    job$loader <- pool$loaders[[which.max(free)]]
    job$slot <- job$loader$free[[1]]
    job$loader$free <- job$loader$free[-1]
    request$index <- pool$next_index
    job$order <- batch_order(request, n)
    job$tries <- 1
    job$answer <- send_order(job$loader, job$order, job$slot)
    pool$jobs <- c(pool$jobs, job)
    pool$next_index <- pool$next_index + request$stride
  }
}

release_last <- function(pool) {
  job <- pool$last
  if (!is.null(job)) {
    job$loader$free <- c(job$loader$free, job$slot)
    pool$last <- NULL
  }
}

# Waits for the oldest job. To the core, that is waiting for a generator.
take_job <- function(pool) {
  job <- pool$jobs[[1]]
  exchange(pool$loaders, 0)
  while (is.null(job$answer$value)) {
    if (is_reachable(job$loader)) {
      exchange(pool$loaders, 20)
      Sys.sleep(0) # Takes an interrupt.
      watch_loaders(pool)
      check_arrival(job$loader, pool$timeout)
    } else {
      suspendInterrupts(replace_loader(pool, job))
    }
  }
  problem <- job$loader$setup$value$error
  if (!is.null(problem)) {
    abort_loader("A loader could not be set up.", pool$folder, parent = problem)
  }
  pool$jobs <- pool$jobs[-1]
  pool$last <- job
  job$answer$value
}

replace_loader <- function(pool, job) {
  old <- job$loader
  ending <- loader_ending(old)
  if (job$tries == tries_per_batch) {
    text <- sprintf("%d loaders died or froze on it. The last %s", job$tries, ending)
    abort_loader(text, pool$folder)
  }
  job$tries <- job$tries + 1
  end_loader(old)
  loader <- start_loader(pool$folder, jobs_per_loader, call = NULL)
  pool$loaders[[Position(function(other) identical(other, old), pool$loaders)]] <- loader
  loader$free <- old$free
  send_update(list(loader), capture_update(NULL, pool$sent))
  for (lost in Filter(function(other) identical(other$loader, old), pool$jobs)) {
    lost$loader <- loader
    lost$answer <- send_order(loader, lost$order, lost$slot)
  }
  text <- sprintf("Replacing a loader of the batch_source(), which %s", ending)
  signal_notice(list(what = "message", kind = "worker", text = text))
}
