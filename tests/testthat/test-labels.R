sample_on("jax")

classifier <- function(loss = "sparse_categorical_crossentropy") {
  set_random_seed(1)
  model <- keras_model_sequential(4) |> layer_dense(3, activation = "softmax")
  compile(model, "sgd", loss)
}

expect_refused <- function(code, text) {
  testthat::expect_error(code, text, class = "kerasfleet_error_batch")
}

test_that("a label that is out of range is refused with its row, and the fix", {
  use_keras()
  model <- classifier()
  before <- flat_weights(model)
  x <- as.matrix(iris[1:4])
  from_1 <- as.integer(iris$Species)
  expect_refused(fit_here(model, x, from_1), "Row 101 of `y` has the label 3.*count from 1")
  expect_identical(flat_weights(model), before)
  expect_refused(evaluate_distributed(model, x, from_1, control = on_thread()), "Row 101")

  # The batches before it are trained, also those in the same bundle.
  batches <- lapply(1:60, \(i) list(numbers(3, 4, from = i), c(0, if (i == 50) -1 else 2, 1)))
  expect_refused(fit_here(model, replaying(batches)), "Batch 50 .*Row 2 .*label -1.*ignore_class")
  expect_same_weights(model, train_on_each(classifier(), batches[1:49]))
})

test_that("labels that the loss does not take as they are, are left alone", {
  use_keras()
  x <- numbers(6, 4)
  y <- c(0, 1, 2, -1, 1, 0)
  ignoring <- loss_sparse_categorical_crossentropy(ignore_class = -1L)
  expect_no_error(fit_here(classifier(ignoring), x, y))
  shifting <- \(y, pred) loss_sparse_categorical_crossentropy(y - 1, pred)
  expect_no_error(fit_here(classifier(shifting), x, c(1, 2, 3, 1, 2, 3)))
  if (on_jax()) {
    expect_no_error(fit_here(classifier(), x, y, sample_weight = as.numeric(y >= 0)))
  }

  inputs <- keras_input(4)
  outputs <- list(
    size = layer_dense(inputs, 1),
    kind = layer_dense(inputs, 2, activation = "softmax")
  )
  model <- keras_model(inputs, outputs)
  compile(model, "sgd", list(size = "mse", kind = "sparse_categorical_crossentropy"))
  expect_no_error(fit_here(model, x, list(size = matrix(7:12), kind = rep(0:1, 3))))
  expect_refused(fit_here(model, x, list(size = matrix(7:12), kind = rep(1:2, 3))), "Row 2")
})

test_that("a bad label that the user's own loss passes on stops the fit, unless it is masked", {
  use_keras()
  local_patient_search()
  x <- numbers(6, 4)
  own <- \(y, pred) op_sparse_categorical_crossentropy(op_add(y, 1), pred)
  model <- classifier(own)
  before <- flat_weights(model)
  text <- if (on_jax()) "gradient is not in row 3 .*labels from 0" else "label value of 3"
  y <- c(0, 1, 2, -1, 1, 0)
  expect_error(fit_here(model, x, y, shuffle = FALSE), text, class = "kerasfleet_error")
  expect_identical(flat_weights(model), before)
  if (on_jax()) {
    masking <- \(y, pred) own(y, pred) * op_cast(y != 2, "float32")
    fit_here(model <- classifier(masking), x, y, shuffle = FALSE, epochs = 1)
    expect_same_weights(model, train_on_each(classifier(masking), list(list(x, y))))
  }
})
