# The case for a trainer behind a launcher. cases.R says what a case is.

# A model of a million weights. It repeats each row, so that a step takes long on a small batch.
repeating <- function(times) {
  keras_model_sequential(100) |>
    layer_repeat_vector(times) |>
    layer_dense(1000, activation = "relu") |>
    layer_dense(900, activation = "relu") |>
    layer_global_average_pooling_1d() |>
    layer_dense(3)
}

cases$launcher <- case(
  "A link of 40 ms and 100 Mbit/s",
  "a local trainer",
  "ms/step",
  within = 1.1,
  \() {
    python <- reticulate::py_exe()
    link <- c(python, "tests/testthat/fixtures/slow_link.py", 40, 100, python)
    batch <- random_batch(16, 100)
    timed <- function(times, ..., launcher = NULL) {
      model <- compiled(\() repeating(times))
      steady(fit_distributed, model, ..., control = fleet_control(launcher = launcher))
    }
    # Steps are to take about 20 ms, and so an epoch 15 seconds.
    times <- 16L
    for (round in 1:3) {
      times <- max(1L, as.integer(round(times * 20 / timed(times, \() batch, steps = 50))))
    }
    data <- random_batch(16 * 750, 100)
    # Each side's speed drifts from minute to minute, so the pairs alternate which comes first.
    both <- function(...) {
      far <- function() {
        step <- timed(times, ..., steps = 750, launcher = link)
        timing <- fit_report()$timing
        c(step, timing[["computing"]], sum(timing) - timing[["startup"]])
      }
      local <- function() timed(times, ..., steps = 750)
      rowMeans(cbind(c(local(), far()), c(far(), local())[c(4, 1:3)]))
    }
    figures <- cbind(both(data[[1]], data[[2]], batch_size = 16), both(\() batch))
    # A shared core changes its speed from minute to minute, which only the second ratio is free of.
    list(
      work = rep(paste("A link of 40 ms and 100 Mbit/s,", c("arrays", "R generator")), each = 2),
      baseline = c("a local trainer", "its steps alone"),
      unit = c("ms/step", "s"),
      theirs = c(figures[c(1, 3), ]),
      ours = c(figures[c(2, 4), ])
    )
  }
)
