# tests/python/trainer/test_same_program.py counts the exports and the compilations.

# Models of one form, with other first weights and another rate.
candidate <- function(seed, rate, loss = "mse") {
  keras3::set_random_seed(seed)
  keras3::keras_model_sequential(4) |>
    keras3::layer_dense(5, activation = "relu") |>
    keras3::layer_batch_normalization() |>
    keras3::layer_dropout(0.3) |>
    keras3::layer_dense(1) |>
    keras3::compile(optimizer = keras3::optimizer_adam(rate), loss = loss)
}

fit_on_rows <- function(model, rows = 32) {
  x <- numbers(rows, 4)
  fit_distributed(model, x, x[, 1], batch_size = 8, epochs = 3, seed = 1, devices = 1, verbose = 0)
  result_of(model)
}

test_that("an R loss is traced anew, so a kept step never has its outer variable's old value", {
  use_keras()
  slope <- 0.9
  loss <- function(y_true, y_pred) {
    error <- y_true - y_pred
    keras3::op_mean(keras3::op_maximum(slope * error, (slope - 1) * error), axis = -1)
  }
  cold <- fit_on_rows(candidate(1, 0.01, loss))

  local_fleet()
  slope <- 0.1
  expect_false(identical(fit_on_rows(candidate(1, 0.01, loss))$weights, cold$weights))
  slope <- 0.9
  expect_identical(fit_on_rows(candidate(1, 0.01, loss)), cold)
})

test_in_full("a grid of unequal folds has the results of cold calls, also after a kill", {
  use_keras()
  cell <- function(seed, rate, rows) {
    model <- candidate(seed, rate)
    result <- fit_on_rows(model, rows)
    result$logs <- evaluate_distributed(model, numbers(9, 4), numbers(9, 1), verbose = 0)
    result
  }
  grid <- function() Map(cell, 1:3, c(0.01, 0.1, 0.001), c(29, 30, 29))
  cold <- grid()

  local_fleet()
  expect_identical(grid(), cold)
  signal_all(list(trainer_of()), "SIGKILL")
  expect_identical(grid(), cold)
})
