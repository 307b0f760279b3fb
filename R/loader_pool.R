# A drawer that has workers make the coming batches of a pass, and hands them over in order.
#
# `pool$jobs` are the batches under way, oldest first. Nothing is ordered past the
# end of a pass, so each pass sees the session's variables as they are at its start.
pool_drawer <- function(source, control, call) {
  rlang::check_installed(c("mirai", "globals"), "for `workers` in `batch_source()`.", call = call)
  pool <- new.env(parent = emptyenv())
  pool$pack <- function() pack_function(worker_job(source$fn), call)
  pool$parcel <- pool$pack() # Refuses what cannot be sent, before any process starts.
  pool$timeout <- control$startup_timeout
  pool$folder <- tempfile("workers")
  pool$workers <- pool$jobs <- list()
  list(
    open = function() {
      dir.create(pool$folder)
      for (i in seq_len(min(source$workers, source$n))) {
        pool$workers[[i]] <- start_worker(pool$folder, jobs_per_worker)
      }
    },
    draw = function(request) draw_from_pool(pool, request, source$n),
    close = function() {
      lapply(pool$workers, end_worker)
      unlink(pool$folder, recursive = TRUE)
    }
  )
}

jobs_per_worker <- 2
tries_per_batch <- 3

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
    stop(result$error)
  }
  result$batch
}

begin_pass <- function(pool, request) {
  while (length(pool$jobs)) {
    take_job(pool) # left over from a pass that a callback has cut short
    release_last(pool)
  }
  is_new <- is_outdated(pool$parcel)
  if (is_new) {
    pool$parcel <- pool$pack()
  }
  if (is_new || is.null(pool$next_index)) {
    lapply(pool$workers, send_parcel, pool$parcel)
  }
  pool$next_index <- request$index
}

order_ahead <- function(pool, request, n) {
  while (pool$next_index <= request$last) {
    free <- vapply(pool$workers, function(worker) length(worker$free), 0L)
    if (!any(free > 0)) {
      break
    }
    job <- new.env(parent = emptyenv())
    job$worker <- pool$workers[[which.max(free)]]
    job$slot <- job$worker$free[[1]]
    job$worker$free <- job$worker$free[-1]
    request$index <- pool$next_index
    job$order <- batch_order(request, n)
    job$tries <- 1
    job$mirai <- send_order(job$worker, job$order, job$slot)
    pool$jobs <- c(pool$jobs, job)
    pool$next_index <- pool$next_index + request$stride
  }
}

release_last <- function(pool) {
  job <- pool$last
  if (!is.null(job)) {
    job$worker$free <- c(job$worker$free, job$slot)
    pool$last <- NULL
  }
}

# Waits for the oldest job. To the core, that is waiting for a generator.
take_job <- function(pool) {
  job <- pool$jobs[[1]]
  pause <- 0.0005
  repeat {
    worker <- job$worker
    while (mirai::unresolved(job$mirai) && worker$process$is_alive()) {
      check_arrival(worker, pool$timeout)
      # Ever longer, since each look takes time from the workers, who have a next batch to make.
      Sys.sleep(pause <- min(2 * pause, 0.01))
    }
    if (mirai::is_mirai_error(worker$setup$data)) {
      stop("A worker could not be set up: ", worker$setup$data, call. = FALSE)
    }
    if (!mirai::unresolved(job$mirai) && !mirai::is_error_value(job$mirai$data)) {
      break
    }
    suspendInterrupts(replace_worker(pool, job))
  }
  pool$jobs <- pool$jobs[-1]
  pool$last <- job
  job$mirai$data
}

check_arrival <- function(worker, timeout) {
  worker$arrived <- isTRUE(worker$arrived) || !mirai::unresolved(worker$setup)
  if (!worker$arrived && Sys.time() > worker$started + timeout) {
    stop("A worker did not start within `startup_timeout`.", call. = FALSE)
  }
}

replace_worker <- function(pool, job) {
  old <- job$worker
  old$process$wait(1000)
  ending <- paste(c(ending_of(old$process), last_words(old$process, 10)), collapse = "\n")
  if (job$tries == tries_per_batch) {
    stop(sprintf("%d workers died on it. The last %s", job$tries, ending), call. = FALSE)
  }
  job$tries <- job$tries + 1
  end_worker(old)
  worker <- start_worker(pool$folder, jobs_per_worker)
  pool$workers[[Position(function(other) identical(other, old), pool$workers)]] <- worker
  worker$free <- old$free
  send_parcel(worker, pool$parcel)
  for (lost in Filter(function(other) identical(other$worker, old), pool$jobs)) {
    lost$worker <- worker
    lost$mirai <- send_order(worker, lost$order, lost$slot)
  }
  text <- sprintf("Replacing a worker of the batch_source(), which %s", ending)
  signal_notice(list(what = "message", kind = "worker", text = text))
}
