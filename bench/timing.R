# How the benchmarks take times.

now <- function() as.numeric(Sys.time())

seconds_of <- function(code) {
  began <- now()
  force(code)
  now() - began
}

# Runs the functions in turn, several times over. Returns the `summary` of each.
alternating <- function(..., runs = 3, summary = stats::median) {
  contenders <- list(...)
  figures <- replicate(runs, vapply(contenders, function(run) run(), 0))
  as.list(apply(figures, 1, summary))
}

# Milliseconds per step in the second epoch, whose start-up is behind it. `steps` is the length
# of an epoch, which a generator is told.
steady <- function(fitter, model, x, ..., steps, has_checkpoints = FALSE) {
  times <- new.env()
  clock <- callback_lambda(
    on_epoch_end = function(epoch, logs) times$ends <- c(times$ends, now()),
    on_epoch_begin = function(epoch, logs) times$began <- now()
  )
  arguments <- list(epochs = 2, steps_per_epoch = if (is.function(x)) steps, callbacks = c(clock))
  if (has_checkpoints) {
    folder <- withr::local_tempdir()
    if (identical(fitter, fit)) {
      arguments$callbacks <- c(clock, callback_backup_and_restore(folder))
    } else {
      arguments$checkpoint <- folder
    }
  }
  suppressMessages(rlang::exec(fitter, model, x, ..., !!!arguments))
  # The first epoch's checkpoint is written between the two.
  1000 * (times$ends[[2]] - if (has_checkpoints) times$ends[[1]] else times$began) / steps
}

# Evaluates `code` as Keras's own way of using so many devices wants it.
under_keras_on <- function(devices, code) {
  if (devices == 1) {
    return(code)
  }
  if (!on_jax) {
    mirrored <- reticulate::import("tensorflow")$distribute$MirroredStrategy
    the_strategy$made <- the_strategy$made %||% mirrored(c("CPU:0", "CPU:1"))
    return(with(the_strategy$made$scope(), code))
  }
  keras$distribution$set_distribution(keras$distribution$DataParallel())
  on.exit(keras$distribution$set_distribution(NULL))
  code
}
the_strategy <- new.env()

# Our time per step and fit()'s, for each number of `devices`. fit() is tried with each
# `steps_per_execution` in `grouping`, and its best time counts.
race <- function(build, ..., steps, our_steps = steps, grouping = 1, devices = 1:2, runs = 3) {
  data <- list(...)
  timed <- function(fitter, model, steps, ...) {
    do.call(steady, c(list(fitter, model), data, steps = steps, ...))
  }
  on_devices <- function(devices) {
    # On TensorFlow, `steps_per_execution` fails on two devices, and hangs on an R generator.
    can_group <- on_jax || (devices == 1 && !is.function(data[[1]]))
    rivals <- lapply(if (can_group) grouping else 1, function(group) {
      model <- under_keras_on(devices, compiled(build, steps_per_execution = group))
      function() under_keras_on(devices, timed(fit, model, steps))
    })
    ours <- function() timed(fit_distributed, compiled(build), our_steps, devices = devices)
    times <- unlist(with_fleet(do.call(alternating, c(ours, rivals, runs = runs))))
    data.frame(devices, ours = times[[1]], theirs = min(times[-1]))
  }
  do.call(rbind, lapply(devices, on_devices))
}

with_workers <- function(work, workers, steps) {
  batch <- random_batch(16, 100)
  run <- function(workers, steps) {
    source <- batch_source(n = steps, workers = workers, function(i, epoch) {
      work()
      batch
    })
    function() steady(fit_distributed, compiled(two_layers), source, steps = steps)
  }
  with_fleet(alternating(theirs = run(0, steps[[1]]), ours = run(workers, steps[[2]])))
}

first_step <- function(fitter, build, batch) {
  model <- compiled(build)
  seconds_of(fitter(model, function() batch, steps_per_epoch = 1, epochs = 1))
}

# The median time per step of three fits, each on all of the session's cluster or devices.
small_steps <- function(rows, devices) {
  set.seed(fleet_rank())
  batch <- random_batch(rows, 100)
  model <- compiled(two_layers)
  times <- replicate(3, steady(fit_distributed, model, \() batch, devices = devices, steps = 1000))
  stats::median(times)
}

two_workers <- function() {
  config <- '{"cluster": {"worker": ["localhost:19731", "localhost:19732"]},
              "task": {"type": "worker", "index": %d}}'
  workers <- lapply(0:1, function(index) {
    env <- c(
      TF_CONFIG = sprintf(config, index),
      KERASFLEET_SECRET = tempdir(),
      KERASFLEET_TRUSTED_NETWORK = "true"
    )
    callr::r_bg(env = env, function() {
      source("bench/session.R")
      small_steps(rows = 8, devices = 1)
    })
  })
  on.exit(lapply(workers, function(worker) worker$kill()))
  lapply(workers, function(worker) worker$wait(300000))
  workers[[1]]$get_result()
}

bare_all_reduce <- function() {
  processes <- lapply(0:1, function(rank) {
    arguments <- c("bench/all_reduce.py", Sys.getenv("KERAS_BACKEND"), rank)
    processx::process$new(reticulate::py_exe(), arguments, stdout = tempfile())
  })
  on.exit(lapply(processes, function(process) process$kill()))
  processes[[1]]$wait(120000)
  printed <- readLines(processes[[1]]$get_output_file())
  as.double(printed[[length(printed)]])
}

# The seconds of a whole fleet_map() of `fn`, and those for each item once the processes are warm.
mapped <- function(fn, items, devices) {
  whole <- seconds_of(
    ends <- fleet_map(seq_len(items), devices = devices, function(i) {
      stopifnot(is.finite(fn()$loss))
      data.frame(process = Sys.getpid(), time = now())
    })
  )
  ends <- do.call(rbind, ends)
  warm <- mean(unlist(tapply(ends$time, ends$process, diff, simplify = FALSE)))
  c(whole, warm / devices)
}
