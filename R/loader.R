# One R process that makes the batches of a batch_source(). It is a mirai daemon
# with a compute profile to itself, so the user's own daemons are untouched, and
# its death is known to be its own.
#
# Each of its `slots` is a file with no name that holds one batch's large arrays.
start_worker <- function(folder, depth) {
  worker <- new.env(parent = emptyenv())
  worker$profile <- basename(tempfile("kerasfleet"))
  worker$slots <- if (.Platform$OS.type == "unix") replicate(depth, new_slot(), simplify = FALSE)
  worker$free <- seq_len(depth)
  worker$has <- list()
  worker$started <- Sys.time()
  url <- keeping_random_stream(mirai::local_url())
  keeping_random_stream(mirai::daemons(url = url, dispatcher = FALSE, .compute = worker$profile))
  worker$process <- start_r(
    "mirai::daemon(commandArgs(TRUE), dispatcher = FALSE, cleanup = FALSE)",
    url,
    folder,
    connections = worker$slots %||% list()
  )
  worker
}

new_slot <- function() {
  path <- tempfile("slot", if (isTRUE(free_shared_memory() > 2^30)) "/dev/shm" else tempdir())
  file.create(path)
  on.exit(unlink(path))
  processx::conn_create_file(path, read = TRUE, write = TRUE)
}

end_worker <- function(worker) {
  end_r(worker$process)
  mirai::daemons(0, .compute = worker$profile)
  lapply(worker$slots, close)
}

send_parcel <- function(worker, parcel) {
  has <- lapply(parcel$data, function(variable) list(fingerprint(variable$value)))
  is_new <- vapply(names(has), function(key) !identical(has[[key]], worker$has[[key]]), TRUE)
  attr(parcel, "bindings") <- NULL
  worker$has <- has
  parcel$data <- parcel$data[is_new]
  worker$setup <- on_worker(worker, rlang::set_env(unpack_parcel, baseenv()), parcel)
}

on_worker <- function(worker, fn, ...) {
  code <- quote(do.call(fn, arguments, quote = TRUE))
  mirai::mirai(
    code,
    .args = list(fn = fn, arguments = list(...)),
    .compute = worker$profile
  )
}

send_order <- function(worker, order, slot) {
  # A process's further connections follow its three standard ones.
  place <- if (length(worker$slots)) {
    list(path = paste0("/dev/fd/", 2 + slot), fd = processx::conn_get_fileno(worker$slots[[slot]]))
  }
  on_worker(worker, ".kerasfleet_job", order, place)
}

# The rest of this file runs in the worker.

unpack_parcel <- function(parcel) {
  global <- globalenv()
  lapply(parcel$load, loadNamespace)
  lapply(parcel$attach, library, character.only = TRUE)
  list2env(as.list(parcel$homes$global, all.names = TRUE), global)
  data <- c(list(), global$.kerasfleet_data)
  data[names(parcel$data)] <- parcel$data
  for (variable in data) {
    home <- if (variable$home == "global") global else parcel$homes[[variable$home]]
    if (!is.null(home)) assign(variable$name, variable$value, home)
  }
  global$.kerasfleet_data <- data
  global$.kerasfleet_job <- parcel$fn
  TRUE
}

worker_job <- function(fn) {
  function(order, place) {
    said <- list()
    keep <- function(condition) {
      said[[length(said) + 1]] <<- condition
      tryInvokeRestart(if (inherits(condition, "warning")) "muffleWarning" else "muffleMessage")
    }
    result <- tryCatch(
      withCallingHandlers(list(batch = make_batch(fn, order)), warning = keep, message = keep),
      error = function(condition) list(error = condition)
    )
    if (!is.null(place) && is.list(result$batch)) {
      # If the slot has no room, the batch takes the slower way.
      result$batch <- tryCatch(put_in_slot(result$batch, place), condition = \(cnd) result$batch)
    }
    c(result, list(said = said))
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
    cell
  }
  put(batch)
}
