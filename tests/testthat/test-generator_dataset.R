only_on("tensorflow")

test_that("its first batches can be inspected, and are still trained", {
  use_keras()
  dataset <- generator_dataset(replaying(some_batches(rep(3, 6))), prefetch = 2)
  expect_s3_class(dataset, "tensorflow.python.data.ops.dataset_ops.DatasetV2")
  iterator <- reticulate::as_iterator(dataset)
  expect_equal(
    as.array(reticulate::iter_next(iterator)[[1]]),
    some_batches(3)[[1]][[1]],
    tolerance = 1e-6
  )
  reticulate::iter_next(iterator)
  expect_error(reticulate::iter_next(iterator), "Pass it to fit_distributed")

  model <- small_model()
  fit_here(model, dataset, epochs = 2)
  expect_same_weights(model, train_on_each(small_model(), rep(some_batches(rep(3, 6)), 2)))
})

test_that("it composes with tfdatasets, for every kind of run", {
  use_keras()
  batches <- some_batches(c(3, 4, 1, 5, 2, 6))
  doubled <- lapply(batches, function(batch) list(batch[[1]] * 2, batch[[2]]))
  dataset <- generator_dataset(replaying(batches), 2) |>
    tfdatasets::dataset_map(\(x, y) list(x * 2, y))
  model <- small_model()
  fit_here(model, dataset, epochs = 2)
  expect_same_weights(model, train_on_each(small_model(), rep(doubled, 2)))

  whole <- joined(doubled)
  x <- whole[[1]]
  y <- whole[[2]]
  expect_equal(
    predict_distributed(model, dataset, control = on_thread()),
    predict(model, x),
    tolerance = 1e-5
  )
  shuffled <- tfdatasets::dataset_shuffle(dataset, 4)
  expect_equal(
    evaluate_distributed(model, shuffled, control = on_thread()),
    evaluate(model, x, y),
    tolerance = 1e-5
  )
})

test_that("a plain fit() is told what to call, and a generator's error keeps its class", {
  use_keras()
  expect_error(
    fit(small_model(), generator_dataset(cycling()), steps_per_epoch = 2, shuffle = FALSE),
    "fit_distributed"
  )

  batches <- cycling()
  failing <- function() {
    if (environment(batches)$i == 3) rlang::abort("gone", class = "my_error") else batches()
  }
  dataset <- generator_dataset(failing, 1) |> tfdatasets::dataset_map(\(x, y) list(x, y))
  error <- expect_error(
    fit_here(small_model(), dataset),
    "batch 4",
    class = "kerasfleet_error_generator"
  )
  expect_s3_class(error$parent, "my_error")
  expect_error(generator_dataset(\() 1), "must be a list", class = "kerasfleet_error_batch")
})

test_that("it is fed where only a function of the pipeline refers to it", {
  use_keras()
  inner <- generator_dataset(replaying(some_batches()), 1) |>
    tfdatasets::dataset_map(\(x, y) list(x, y))
  dataset <- tfdatasets::range_dataset(0, 2) |> tfdatasets::dataset_flat_map(\(i) inner)
  model <- small_model()
  fit_here(model, dataset)
  expect_same_weights(model, train_on_each(small_model(), rep(some_batches(), 2)))
})
