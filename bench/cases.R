# A case's `run` returns two figures in `unit`: `ours`, and the baseline's as `theirs`. It may
# return several of each, with their own `devices`, `work`, `baseline`, `faster` or `within`.
#
# A `faster` target is the least theirs / ours, and a `within` one the most ours / theirs. It is
# `against` the baseline on the same backend, or that on the "fastest" backend. A `race` is
# reported against both.
case <- function(
  work,
  baseline,
  unit,
  run,
  faster = NA,
  within = NA,
  race = FALSE,
  against = "same",
  backends = c("tensorflow", "jax"),
  for_gpu = FALSE
) {
  as.list(environment())
}

race_case <- function(work, run, ..., baseline = "fit()", unit = "ms/step") {
  case(work, baseline, unit, run, race = TRUE, ...)
}

# For what a backend has no part in, or only TensorFlow has.
tensorflow_case <- function(...) case(..., backends = "tensorflow")

cases <- list()

# One fit, against Keras's own ----------------------------------------------------------------

cases$small <- race_case("16x100 batches, R generator", faster = 5, against = "fastest", \() {
  batch <- random_batch(16, 100)
  race(two_layers, \() batch, steps = 100, our_steps = 2000, grouping = c(1, 20))
})

cases$arrays <- race_case("16x100 batches, arrays", faster = 2, against = "fastest", \() {
  data <- random_batch(16 * 1000, 100)
  race(two_layers, data[[1]], data[[2]], batch_size = 16, steps = 1000, grouping = c(1, 50))
})

cases$source <- case("16x100 batches, batch_source()", "a generator", "ms/step", \() {
  batch <- random_batch(16, 100)
  timed <- \(data) \() steady(fit_distributed, compiled(two_layers), data, steps = 2000)
  with_fleet(alternating(theirs = timed(\() batch), ours = timed(batch_source(\(...) batch, 2000))))
})

cases$images <- race_case(
  "32x128x128x3 doubles, R generator",
  faster = 8,
  against = "fastest",
  \() {
    batch <- random_batch(32, 128, 128, 3)
    race(pooled, \() batch, steps = 15, our_steps = 100)
  }
)

cases$convolutions <- race_case("Convolutions, arrays", faster = 1, \() {
  data <- random_batch(32 * 20, 32, 32, 3)
  race(convolutions, data[[1]], data[[2]], steps = 20, runs = 7)
})

cases$idle <- case("Idle between steps of convolutions", "computing", "s", within = 0.01, \() {
  data <- random_batch(32 * 400, 32, 32, 3)
  timing <- fit_report(fit_distributed(
    compiled(convolutions),
    data[[1]],
    data[[2]],
    epochs = 1
  ))$timing
  list(theirs = timing[["computing"]], ours = timing[["input"]])
})

cases$shuffled <- race_case("A shuffled array of 1 GB", faster = 1, \() {
  data <- random_batch(2^17, 1024)
  build <- \() two_layers(keras_model_sequential(1024))
  race(
    build,
    data[[1]],
    data[[2]],
    batch_size = 512,
    steps = 256,
    grouping = c(1, 8),
    devices = 1,
    runs = 5
  )
})

cases$dataset <- race_case("A native tfdatasets pipeline", faster = 1, \() {
  dataset <- lapply(random_batch(32 * 500, 100), reticulate::np_array, "float32") |>
    tfdatasets::tensor_slices_dataset() |>
    tfdatasets::dataset_batch(32) |>
    tfdatasets::dataset_map(\(x, y) list(x * 2, y)) |>
    tfdatasets::dataset_prefetch()
  race(two_layers, dataset, shuffle = FALSE, steps = 500, grouping = c(1, 50), devices = 1)
})

cases$predict <- race_case(
  "Predicting 500,000 rows, with start-up",
  baseline = "predict()",
  unit = "s",
  faster = 1,
  \() {
    x <- random_batch(5e5, 100)[[1]]
    alternating(
      theirs = \() seconds_of(predict(two_layers(), x)),
      ours = \() seconds_of(predict_distributed(two_layers(), x)),
      runs = 1
    )
  }
)

cases$scan <- case(
  "16x100 batches, arrays",
  "a bare lax.scan",
  "ms/step",
  within = 1.5,
  backends = "jax",
  \() {
    data <- random_batch(16 * 10000, 100)
    scan <- reticulate::import_from_path("bare", "bench")$bare_scan
    ours <- function() {
      model <- compiled(two_layers)
      steady(fit_distributed, model, data[[1]], data[[2]], batch_size = 16, steps = 10000)
    }
    with_fleet(alternating(
      theirs = scan(compiled(two_layers), data[[1]], data[[2]], 16L),
      ours = ours
    ))
  }
)

cases$watching <- case(
  "16x100 batches, arrays, with on_nan = \"stop\"",
  "\"continue\"",
  "ms/step",
  within = 1.02,
  \() {
    data <- random_batch(16 * 10000, 100)
    timed <- function(on_nan) {
      control <- fleet_control(on_nan = on_nan)
      model <- compiled(two_layers)
      \() {
        steady(
          fit_distributed,
          model,
          data[[1]],
          data[[2]],
          batch_size = 16,
          steps = 10000,
          control = control
        )
      }
    }
    # Runs differ by up to 40% on a shared core, and the fastest of many is disturbed least.
    with_fleet(
      alternating(theirs = timed("continue"), ours = timed("stop"), runs = 11, summary = min)
    )
  }
)

cases$resnet <- tensorflow_case("ResNet50, to the first step", "fit()", "s", within = 1.2, \() {
  build <- \() application_resnet50(weights = NULL, input_shape = c(64L, 64L, 3L), classes = 3L)
  batch <- random_batch(8, 64, 64, 3)
  alternating(
    theirs = \() first_step(fit, build, batch),
    ours = \() first_step(fit_distributed, build, batch),
    runs = 1
  )
})

# Many fits -----------------------------------------------------------------------------------

cases$fleet <- race_case(
  "Ten short fits and evaluations, in with_fleet()",
  unit = "s",
  faster = 1,
  \() {
    data <- random_batch(1600, 100)
    short_fit(data, fit, evaluate) # Neither is charged for what Keras sets up once.
    list(
      theirs = seconds_of(replicate(10, short_fit(data, fit, evaluate))),
      ours = seconds_of(with_fleet(replicate(10, short_fit(data))))
    )
  }
)

cases$grid <- case(
  "Five folds by eight rates, in with_fleet(), with start-up",
  "fit()",
  "s",
  faster = 3,
  \() {
    grid_search(fit, evaluate, 0.01, 1) # Neither is charged for what Keras sets up once.
    list(
      theirs = seconds_of(grid_search(fit, evaluate)),
      ours = seconds_of(with_fleet(grid_search())),
      faster = if (on_jax) 6 else 3
    )
  }
)

cases$map <- case(
  "fleet_map() of eight such fits, two at once",
  "one at a time",
  "s",
  faster = 1.6,
  \() {
    Sys.setenv(
      OMP_NUM_THREADS = 1,
      TF_NUM_INTRAOP_THREADS = 1,
      TF_NUM_INTEROP_THREADS = 1,
      XLA_FLAGS = "--xla_cpu_multi_thread_eigen=false --xla_cpu_parallel_codegen_split_count=1"
    )
    data <- random_batch(1600, 100)
    list(
      work = c("fleet_map() of eight such fits, two at once", "The same, for each later item"),
      theirs = mapped(\() short_fit(data), items = 8, devices = 1),
      ours = mapped(\() short_fit(data), items = 8, devices = 2)
    )
  }
)

cases$startup <- case("A whole one-step fit", "importing the backend", "s", \() {
  batch <- random_batch(16, 100)
  python <- c("-c", shQuote(paste("import", Sys.getenv("KERAS_BACKEND"))))
  times <- alternating(
    theirs = \() seconds_of(system2(reticulate::py_exe(), python, stderr = FALSE, timeout = 120)),
    ours = \() first_step(fit_distributed, two_layers, batch)
  )
  c(times, within = if (on_jax) NA else 1.6)
})

# Sources and clusters ------------------------------------------------------------------------

cases$generator <- case(
  "A generator that computes for 10 ms",
  "it alone",
  "ms/step",
  within = 1.05,
  \() {
    batch <- random_batch(16, 100)
    work <- computation(0.01)
    taken <- NULL
    generator <- function() {
      taken <<- c(taken, seconds_of(work()))
      batch
    }
    own_time <- \() 1000 * mean(utils::tail(taken, 100))
    runs <- with_fleet(replicate(5, {
      replicate(100, generator(), simplify = FALSE)
      c(
        alone = own_time(),
        fit = steady(fit_distributed, compiled(two_layers), generator, steps = 100),
        in_fit = own_time()
      )
    }))
    # A shared core changes its speed from second to second, which only the second ratio is free of.
    typical <- runs[, order(runs["fit", ] / runs["in_fit", ])[[3]]]
    list(
      baseline = c("it alone", "its own time in that epoch"),
      theirs = c(stats::median(runs["alone", ]), typical[["in_fit"]]),
      ours = c(stats::median(runs["fit", ]), typical[["fit"]])
    )
  }
)

cases$computing <- tensorflow_case(
  "40 ms of computing, 2 loaders",
  "none",
  "ms/step",
  faster = 1.7,
  \() {
    with_workers(computation(0.04), workers = 2, steps = c(40, 100))
  }
)

cases$waiting <- tensorflow_case("40 ms of waiting, 8 loaders", "none", "ms/step", faster = 6, \() {
  with_workers(\() Sys.sleep(0.04), workers = 8, steps = c(25, 300))
})

cases$cluster <- case(
  "Two workers on loopback, small batches",
  "two replicas",
  "ms/step",
  within = 2,
  \() {
    list(
      baseline = c("two replicas", "one bare all-reduce"),
      within = c(2, NA),
      theirs = c(with_fleet(small_steps(rows = 16, devices = 2)), bare_all_reduce()),
      ours = two_workers()
    )
  }
)

# Memory and checkpoints ----------------------------------------------------------------------

cases$epochs <- case("Short epochs, 100 million weights", "fit()", "s", \() {
  list(
    work = c("30 short epochs, 100 million weights", "Peak memory in those epochs"),
    unit = c("s", "MB"),
    within = c(1.1, 1.4),
    theirs = large_fit(quote(fit(model, x, y, batch_size = 8, epochs = 30)))[1:2],
    ours = large_fit(quote(fit_distributed(model, x, y, batch_size = 8, epochs = 30)))[1:2]
  )
})

# Checkpoints fall within the epoch, as in a long one.
cases$large <- case("100 million weights, Adam, checkpoints", "fit()", "MB", \() {
  ours <- quote({
    often <- fleet_control(checkpoint_every = 0.001, prefetch = 1)
    fit_distributed(model, x, y, batch_size = 8, checkpoint = tempfile(), control = often)
  })
  list(
    work = c(
      "Peak memory, 100 million weights, checkpoints",
      "Memory held after that fit",
      "The session's part of that peak",
      "The trainer's part of that peak"
    ),
    baseline = rep(c("fit()", "the weights and Adam's slots"), each = 2),
    within = c(1.4, 1, NA, NA),
    theirs = c(
      large_fit(quote(fit(model, x, y, batch_size = 8, epochs = 1)))[2:3],
      rep(3 * 4e8 / 2^20, 2)
    ),
    ours = large_fit(ours)[2:5]
  )
})

cases$frozen <- tensorflow_case(
  "A later checkpoint, 324 MB frozen under LoRA",
  "what has changed",
  "MB",
  within = 1.1,
  \() {
    model <- compiled(function() {
      model <- square(9000)
      model$layers[[1]]$enable_lora(24L)
      model
    })
    data <- random_batch(8, 9000)
    folder <- tempfile()
    fit_distributed(model, data[[1]], data[[2]], epochs = 3, checkpoint = folder)
    changed <- c(model$trainable_variables, model$optimizer$variables)
    list(
      theirs = 4 * sum(vapply(changed, \(variable) length(as.array(variable)), 0)) / 2^20,
      ours = file.size(max(dir(folder, "^checkpoint", full.names = TRUE))) / 2^20
    )
  }
)

cases$snapshots <- tensorflow_case(
  "Snapshots, 25 million weights",
  "the fit",
  "s",
  within = 0.05,
  \() {
    build <- function() {
      keras_model_sequential(c(128, 128, 3)) |>
        layer_average_pooling_2d(2) |>
        layer_flatten() |>
        layer_dense(2048) |>
        layer_dense(3)
    }
    batch <- random_batch(32, 128, 128, 3)
    timing <- fit_report(fit_distributed(compiled(build), \() batch, steps_per_epoch = 250))$timing
    list(theirs = sum(timing) - timing[["startup"]], ours = timing[["snapshots"]])
  }
)

cases$steps <- case("Memory after 50,000 steps", "after 5,000", "MB", within = 1.1, \() {
  growth(10, two_layers, random_batch(16, 100), steps = 5000)
})

cases$backlog <- tensorflow_case(
  "Memory after 500 slow steps",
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
    growth(10, build, random_batch(32, 128, 128, 3), steps = 50)
  }
)

cases$fits <- case("Memory after 20 fits, in with_fleet()", "after 2", "MB", within = 1.1, \() {
  with_fleet(after_fits(\() sum(footprint())))
})

cases$descriptors <- case(
  "Open files after 20 fits",
  "after 2",
  "files",
  within = 1,
  backends = "jax",
  \() {
    after_fits(ps::ps_num_fds)
  }
)
