sample_on("tensorflow")

mapped <- function(generator) {
  generator_dataset(generator, 2) |> tfdatasets::dataset_map(\(x, y) list(x, y))
}

python_threads_named <- function(name) {
  sum(vapply(reticulate::import("threading")$enumerate(), \(thread) thread$name == name, TRUE))
}

evaluate_here <- function(...) evaluate_distributed(..., devices = 1, control = on_thread())

# On JAX, evaluate() inside fit() is an error of Keras's, so there is nothing to compare with.
test_on_tensorflow("a run in a callback disturbs no more than evaluate() does under fit()", {
  use_keras()
  batches <- some_batches(rep(4, 6))
  held_out <- some_batches(c(3, 3))
  whole <- joined(held_out)
  fit_with <- function(fit, data, score) {
    model <- small_model(metrics = "mae")
    scores <- NULL
    note <- function(...) scores <<- c(scores, score(model)$loss)
    callback <- callback_lambda(
      on_train_batch_end = \(batch, logs) if (batch == 2) note(),
      on_epoch_end = note
    )
    history <- fit(model, data, steps_per_epoch = 3, epochs = 2, callbacks = list(callback))
    list(flat_weights(model), history$metrics, scores)
  }
  rows <- tfdatasets::tensor_slices_dataset(reticulate::tuple(joined(batches)))
  plain <- fit_with(
    \(...) fit(..., shuffle = FALSE, verbose = 0),
    tfdatasets::dataset_batch(rows, 4),
    \(model) evaluate(model, whole[[1]], whole[[2]], verbose = 0)
  )

  nested <- fit_with(fit_here, mapped(cycling(batches)), function(model) {
    before <- python_threads_named("kerasfleet-data")
    logs <- evaluate_here(model, mapped(cycling(held_out)), steps = 2)
    expect_equal(python_threads_named("kerasfleet-data"), before)
    logs
  })
  expect_equal(nested, plain, tolerance = 1e-5)
  expect_equal(fit_report()[c("status", "steps")], list(status = "completed", steps = 6))
  expect_equal(python_threads_named("kerasfleet-data"), 0)
})

test_that("a run in a generator leaves the fit alone, even on the fit's own model", {
  use_keras()
  batches <- some_batches(rep(4, 8))
  reference <- small_model()
  expected <- fit_here(reference, cycling(batches), steps_per_epoch = 4, epochs = 2)

  model <- small_model()
  following <- cycling(batches)
  generator <- function() {
    if (environment(following)$i == 6) {
      evaluate_here(model, mapped(cycling()), steps = 2)
    }
    following()
  }
  history <- fit_here(model, mapped(generator), steps_per_epoch = 4, epochs = 2)
  expect_same_weights(model, reference)
  expect_equal(history$metrics, expected$metrics, tolerance = 1e-5)
  expect_equal(fit_report()$steps, 8)
})

test_that("a callback may evaluate on the dataset that is being trained on", {
  use_keras()
  model <- small_model()
  dataset <- mapped(cycling())
  score <- callback_lambda(on_epoch_end = \(epoch, logs) evaluate_here(model, dataset, steps = 2))
  fit_here(model, dataset, steps_per_epoch = 12, epochs = 2, callbacks = list(score))
  expect_equal(steps_taken(model), 24)
  expect_equal(python_threads_named("kerasfleet-data"), 0)
})

test_that("Ctrl-C in an inner run ends the outer one too", {
  use_keras()
  model <- small_model()
  control <- on_thread(on_interrupt = "return")
  interrupting <- function() {
    tools::pskill(Sys.getpid(), tools::SIGINT)
    Sys.sleep(10)
  }
  score <- callback_lambda(
    on_epoch_end = \(epoch, logs) evaluate_distributed(model, interrupting, control = control)
  )
  fit_here(model, cycling(), steps_per_epoch = 2, epochs = 3, callbacks = score, control = control)
  expect_equal(fit_report()[c("status", "steps")], list(status = "interrupted", steps = 2))
})

test_that("R code in a dataset may start a run", {
  use_keras()
  teacher <- small_model()
  x <- numbers(4, 4)
  label <- function(i) predict_distributed(teacher, x, control = on_thread())
  tf <- tf_module()
  dataset <- tfdatasets::range_dataset(0, 2) |>
    tfdatasets::dataset_map(function(i) {
      y <- tf$numpy_function(label, list(i), tf$float64)
      list(tf$constant(x), tf$ensure_shape(y, list(4L, 1L)))
    })
  model <- small_model()
  fit_here(model, dataset)
  expect_equal(steps_taken(model), 2)
})
