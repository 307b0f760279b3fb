# Each case's `run` returns two figures in `unit`: a baseline's, and kerasfleet's.
# A `faster` target is the least baseline / ours, and a `within` one the most ours / baseline.
case <- function(work, baseline, unit, run, faster = NA, within = NA) {
  list(work = work, baseline = baseline, unit = unit, run = run, faster = faster, within = within)
}

cases <- list(
  small = case("16x100 batches, two dense layers", "fit()", "ms/step", faster = 4, \() {
    batch <- random_batch(16, 100)
    against_fit(two_layers, \() batch, steps = 500, our_steps = 3000)
  }),
  images = case("32x128x128x3 double batches, pooled", "fit()", "ms/step", faster = 12, \() {
    batch <- random_batch(32, 128, 128, 3)
    against_fit(pooled, \() batch, steps = 30, our_steps = 300)
  }),
  generator = case(
    "A generator that computes for 10 ms",
    "it alone",
    "ms/step",
    within = 1.15,
    \() {
      batch <- random_batch(16, 100)
      work <- computation(0.01)
      generator <- function() {
        work()
        batch
      }
      alternating(
        \() seconds_of(replicate(200, generator(), simplify = FALSE)) / 200 * 1000,
        \() steady(fit_distributed, two_layers, generator, steps = 200),
        runs = 5
      )
    }
  ),
  computing = case("40 ms of computing, 2 workers", "0 workers", "ms/step", faster = 1.7, \() {
    with_workers(computation(0.04), workers = 2, steps = c(100, 300))
  }),
  waiting = case("40 ms of waiting, 8 workers", "0 workers", "ms/step", faster = 6, \() {
    with_workers(\() Sys.sleep(0.04), workers = 8, steps = c(50, 400))
  }),
  snapshots = case("Snapshots, 25 million weights, images", "the fit", "s", within = 0.05, \() {
    build <- function() {
      keras_model_sequential(c(128, 128, 3)) |>
        layer_average_pooling_2d(2) |>
        layer_flatten() |>
        layer_dense(2048) |>
        layer_dense(3)
    }
    batch <- random_batch(32, 128, 128, 3)
    timing <- fit_report(fit_distributed(compiled(build), \() batch, steps_per_epoch = 250))$timing
    c(sum(timing) - timing[["startup"]], timing[["snapshots"]])
  }),
  arrays = case("Arrays in memory", "fit()", "ms/step", faster = 1, \() {
    data <- random_batch(32000, 100)
    against_fit(two_layers, data[[1]], data[[2]], steps = 1000, given = FALSE)
  }),
  dataset = case("A native tfdatasets pipeline", "fit()", "ms/step", faster = 1, \() {
    dataset <- lapply(random_batch(32000, 100), op_array, "float32") |>
      tfdatasets::tensor_slices_dataset() |>
      tfdatasets::dataset_batch(32) |>
      tfdatasets::dataset_map(\(x, y) list(x * 2, y)) |>
      tfdatasets::dataset_prefetch()
    against_fit(two_layers, dataset, shuffle = FALSE, steps = 1000, given = FALSE)
  }),
  convolutions = case("Convolutions, bound by compute", "fit()", "ms/step", faster = 1, \() {
    build <- function() {
      keras_model_sequential(c(32, 32, 3)) |>
        layer_conv_2d(64, 3, activation = "relu") |>
        layer_conv_2d(64, 3, activation = "relu") |>
        layer_global_average_pooling_2d() |>
        layer_dense(3)
    }
    data <- random_batch(1600, 32, 32, 3)
    against_fit(build, data[[1]], data[[2]], steps = 50, given = FALSE)
  }),
  startup = case("A whole one-step fit", "import tensorflow", "s", within = 1.6, \() {
    batch <- random_batch(16, 100)
    python <- c("-c", shQuote("import tensorflow"))
    alternating(
      \() seconds_of(system2(reticulate::py_exe(), python, stderr = FALSE, timeout = 120)),
      \() first_step(fit_distributed, two_layers, batch),
      runs = 5
    )
  }),
  resnet = case("ResNet50, time to the first step", "fit()", "s", within = 1.2, \() {
    build <- \() application_resnet50(weights = NULL, input_shape = c(64L, 64L, 3L), classes = 3L)
    batch <- random_batch(8, 64, 64, 3)
    alternating(\() first_step(fit, build, batch), \() first_step(fit_distributed, build, batch))
  }),
  steps = case("Memory after 50,000 steps", "after 5,000", "MB", within = 1.1, \() {
    footprints_at(c(1, 10), two_layers, random_batch(16, 100), steps = 5000)
  }),
  backlog = case(
    "Memory after 500 slow steps, fast generator",
    "after 50",
    "MB",
    within = 1.1,
    \() {
      build <- function() {
        keras_model_sequential(c(128, 128, 3)) |>
          layer_conv_2d(8, 3, strides = 2) |>
          layer_global_average_pooling_2d() |>
          layer_dense(3)
      }
      footprints_at(c(1, 10), build, random_batch(32, 128, 128, 3), steps = 50)
    }
  ),
  fits = case("Memory after 20 fits", "after 2", "MB", within = 1.1, \() {
    after_fits(\() footprint()[["session"]])
  }),
  descriptors = case("Open descriptors after 20 fits", "after 2", "files", within = 1, \() {
    after_fits(ps::ps_num_fds)
  }),
  cluster = case("Two workers on loopback, small batches", "two replicas", "ms/step", \() {
    batch <- random_batch(16, 100)
    alternating(\() steady(fit_distributed, two_layers, \() batch, steps = 1000), two_workers)
  })
)
