# How the benchmarks measure memory.

# The resident megabytes of a session, and of the processes that it has started.
footprint <- function(session = ps::ps_handle()) {
  resident <- function(process) {
    tryCatch(ps::ps_memory_info(process)[["rss"]], error = function(condition) 0)
  }
  children <- tryCatch(ps::ps_children(session), error = function(condition) NULL)
  c(session = resident(session), trainer = sum(vapply(children, resident, 0))) / 2^20
}

# Our memory after the first and the last of the `epochs`, in the process that has grown more.
growth <- function(epochs, build, batch, steps) {
  found <- list()
  note <- callback_lambda(on_epoch_end = function(epoch, logs) {
    gc()
    found[[epoch]] <<- footprint()
  })
  suppressMessages(fit_distributed(
    compiled(build),
    function() batch,
    steps_per_epoch = steps,
    epochs = epochs,
    callbacks = note
  ))
  worse <- which.max(found[[epochs]] / found[[1]])
  list(theirs = found[[1]][[worse]], ours = found[[epochs]][[worse]])
}

after_fits <- function(measure) {
  model <- compiled(two_layers)
  batch <- random_batch(16, 100)
  figures <- replicate(20, {
    suppressMessages(fit_distributed(model, function() batch, steps_per_epoch = 100))
    gc()
    measure()
  })
  list(theirs = figures[[2]], ours = figures[[20]])
}

# Evaluates `code` in a new session that has a `model` of 100 million weights, with `x` and `y`.
# Returns its seconds, the peak megabytes with any trainer, those that are held afterwards, and the
# session's and the trainer's parts of the peak.
large_fit <- function(code) {
  session <- callr::r_bg(args = list(deparse(code)), function(code) {
    source("bench/session.R")
    data <- random_batch(32, 10000)
    variables <- list(model = compiled(\() square(10000)), x = data[[1]], y = data[[2]])
    seconds <- seconds_of(eval(parse(text = code), variables))
    gc()
    c(seconds, sum(footprint()))
  })
  peak <- peak_footprint(session)
  c(append(session$get_result(), sum(peak), after = 1), unname(peak))
}

# The footprint() of a session from callr::r_bg(), at the moment when it is largest.
peak_footprint <- function(session, pause = 0.05) {
  on.exit(session$kill())
  deadline <- now() + 600
  peak <- 0
  while (session$is_alive() && now() < deadline) {
    held <- footprint(session$as_ps_handle())
    peak <- if (sum(held) > sum(peak)) held else peak
    Sys.sleep(pause)
  }
  session$get_result()
  peak
}
