# What the benchmarks in cases.R measure with. Sourced in a fresh session for each.
Sys.setenv(TF_CPP_MIN_LOG_LEVEL = "3")
tf <- reticulate::import("tensorflow")
tf$config$set_logical_device_configuration(
  tf$config$list_physical_devices("CPU")[[1]],
  rep(list(tf$config$LogicalDeviceConfiguration()), 2)
)
library(keras3)
library(kerasfleet)
options(keras.verbose = 0)
strategy <- tf$distribute$MirroredStrategy(list("CPU:0", "CPU:1"))

now <- function() as.numeric(Sys.time())

seconds_of <- function(code) {
  began <- now()
  force(code)
  now() - began
}

# Runs the functions in turn, several times over. Returns the median of each.
alternating <- function(..., runs = 3) {
  contenders <- list(...)
  apply(replicate(runs, vapply(contenders, function(run) run(), 0)), 1, stats::median)
}

compiled <- function(build) {
  with(strategy$scope(), {
    model <- build()
    compile(model, optimizer = "adam", loss = "mse")
  })
  model
}

# Milliseconds per step in the second epoch, whose start-up is behind it.
steady <- function(fitter, build, ..., steps, given = TRUE) {
  times <- new.env()
  clock <- callback_lambda(
    on_epoch_begin = function(epoch, logs) times$began <- now(),
    on_epoch_end = function(epoch, logs) times$taken <- now() - times$began
  )
  suppressMessages(fitter(
    compiled(build),
    ...,
    epochs = 2,
    steps_per_epoch = if (given) steps,
    callbacks = list(clock)
  ))
  1000 * times$taken / steps
}

against_fit <- function(build, ..., steps, our_steps = steps, given = TRUE) {
  arguments <- list(...)
  run <- function(fitter, steps) {
    function() do.call(steady, c(list(fitter, build), arguments, steps = steps, given = given))
  }
  alternating(run(fit, steps), run(fit_distributed, our_steps))
}

random_batch <- function(...) {
  list(array(stats::rnorm(prod(...)), c(...)), matrix(stats::rnorm(3 * ..1), ..1))
}

two_layers <- function(input = keras_model_sequential(100)) {
  input |>
    layer_dense(32, activation = "relu") |>
    layer_dense(3)
}

pooled <- function() {
  two_layers(keras_model_sequential(c(128, 128, 3)) |> layer_global_average_pooling_2d())
}

# A fixed amount of arithmetic that takes this long on a core of its own.
computation <- function(seconds) {
  work <- function(n) {
    for (i in seq_len(n)) {
      sqrt(i)
    }
  }
  work(1e5)
  n <- 2e6 * seconds / stats::median(replicate(5, seconds_of(work(2e6))))
  function() work(n)
}

# The resident megabytes of the session and its trainer, and the session's descriptors.
footprint <- function() {
  gc()
  processes <- c(list(ps::ps_handle()), ps::ps_children())
  sizes <- vapply(processes, function(process) ps::ps_memory_info(process)[["rss"]], 0)
  c(session = sizes[[1]], trainer = sum(sizes[-1])) / 2^20
}

footprints_at <- function(epochs, build, batch, steps) {
  found <- list()
  note <- callback_lambda(on_epoch_end = function(epoch, logs) {
    found[[epoch]] <<- if (epoch %in% epochs) footprint() else NA
  })
  suppressMessages(fit_distributed(
    compiled(build),
    function() batch,
    steps_per_epoch = steps,
    epochs = max(epochs),
    callbacks = note
  ))
  # Of the two processes, the one that has grown more.
  worse <- which.max(found[[epochs[[2]]]] / found[[epochs[[1]]]])
  c(found[[epochs[[1]]]][[worse]], found[[epochs[[2]]]][[worse]])
}

with_workers <- function(work, workers, steps) {
  batch <- random_batch(16, 100)
  run <- function(workers, steps) {
    source <- batch_source(n = steps, workers = workers, function(i, epoch) {
      work()
      batch
    })
    function() steady(fit_distributed, two_layers, source, steps = steps, given = FALSE)
  }
  alternating(run(0, steps[[1]]), run(workers, steps[[2]]), runs = 5)
}

first_step <- function(fitter, build, batch) {
  model <- compiled(build)
  seconds_of(fitter(model, function() batch, steps_per_epoch = 1, epochs = 1))
}

after_fits <- function(measure) {
  model <- compiled(two_layers)
  batch <- random_batch(16, 100)
  figures <- replicate(20, {
    fit_distributed(model, function() batch, steps_per_epoch = 100)
    measure()
  })
  figures[c(2, 20)]
}

two_workers <- function() {
  config <- '{"cluster": {"worker": ["localhost:19731", "localhost:19732"]},
              "task": {"type": "worker", "index": %d}}'
  workers <- lapply(0:1, function(index) {
    env <- c(TF_CONFIG = sprintf(config, index), KERASFLEET_SECRET = tempdir())
    callr::r_bg(env = env, function() {
      source("bench/measure.R")
      batch <- random_batch(8, 100)
      steady(fit_distributed, two_layers, function() batch, devices = 1, steps = 1000)
    })
  })
  on.exit(lapply(workers, function(worker) worker$kill()))
  lapply(workers, function(worker) worker$wait(300000))
  workers[[1]]$get_result()
}
