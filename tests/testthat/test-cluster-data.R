sample_on("tensorflow")

test_in_full("workers whose data would not be trained exactly once are refused, and told the fix", {
  results <- results_of(start_cluster({
    attempt <- function(...) {
      outcome <- outcome_of(small_model(), ...)
      list(class = outcome$class, said = outcome$said, steps = outcome$report$steps)
    }
    x <- numbers(16, 4)
    y <- numbers(16, 1)
    rows <- withr::with_seed(rank, sample(16))
    result$arrays <- attempt(x[rows, ], y[rows])
    result$validation <- attempt(x, y, validation_data = list(x, y + rank))
    by_rows <- \(i, epoch) list(x[rows[4 * i - 3:0], ], y[rows[4 * i - 3:0]])
    result$source <- attempt(batch_source(by_rows, 4, workers = rank - 1))
    result$generator <- attempt(cycling(), steps_per_epoch = 9)
    result$short <- attempt(replaying(some_batches(3)))
    if (!on_jax()) {
      slices <- tfdatasets::tensor_slices_dataset(reticulate::tuple(x, y))
      result$dataset <- attempt(tfdatasets::dataset_batch(slices, 4))
    }
    result$alike_at_first <- attempt(replaying(some_batches(c(5, 5, rank, 2))))
    unrepeatable <- \(i, epoch) list(x + as.numeric(Sys.time()) %% 1, y)
    result$unrepeatable <- attempt(batch_source(unrepeatable, 4))
  }))
  expected <- c(
    arrays = "training arrays have other values on worker 2.*set.seed",
    validation = "validation arrays have other values on worker 2",
    source = "batch_source.. has another batch 1 on worker 2.*set.seed",
    generator = "same batches on workers 1 and 2.*fleet_size.. == fleet_rank",
    short = "same batches on workers 1 and 2",
    dataset = if (!on_jax()) "same batches on workers 1 and 2.*dataset_shard"
  )
  for (result in results) {
    for (name in names(expected)) {
      expect_equal(result[[name]][-2], list(class = "kerasfleet_error_argument", steps = 0))
      expect_match(result[[name]]$said, expected[[name]])
    }
    expect_equal(result$alike_at_first[-2], list(class = NULL, steps = 4))
    expect_equal(result$unrepeatable[-2], list(class = NULL, steps = 2))
  }
})

test_in_full("a model that preprocesses is given the batches of one machine", {
  use_keras()
  code <- quote({
    set_random_seed(1)
    centring <- Model("Centring", preprocess_samples = function(x, y = NULL, sample_weight = NULL) {
      reticulate::tuple(x - op_mean(x, axis = 1), y)
    })
    input <- keras_input(4)
    model <- compile(centring(input, layer_dense(input, 1)), "sgd", "mse")
    fit_distributed(model, numbers(21, 4), numbers(21, 1), batch_size = 5, epochs = 2, seed = 1)
    result <- result_of(model)
  })
  expect_equal(results_of(start_cluster(!!code))[[2]], eval(code), tolerance = 1e-5)
})

test_on_tensorflow("a step that would need one device is refused in a cluster, in the same words", {
  results <- results_of(start_cluster({
    attempt <- function(f) {
      model <- small_model(\(x) layer_lambda(x, f, name = "odd"))
      outcome_of(model, numbers(16, 4), numbers(16, 1), batch_size = 8)[c("class", "said")]
    }
    result$mixing <- attempt(\(x) x - op_mean(x, axis = 1))
    result$static <- attempt(\(x) x / (x$shape[[1]] %||% 1))
  }))
  for (result in results) {
    expect_equal(c(result$mixing$class, result$static$class), rep("kerasfleet_error_model", 2))
    expect_match(result$mixing$said, "Layer `odd`.*`Sub`.*JAX.*step_reduction")
    expect_match(result$static$said, "fixed number of rows")
  }
})

test_on_tensorflow("a checkpoint of two workers of the last release has each row trained once", {
  use_keras()
  # Release 09891d8 wrote it after 3 steps of fit_counting(), on two replicas for each worker.
  copy <- function(folder) {
    dir.create(folder)
    file.copy(dir(test_path("fixtures", "format-2-workers"), full.names = TRUE), folder)
    folder
  }
  alone <- copy(file.path(withr::local_tempdir(), "saved"))
  expect_message(
    counts <- fit_counting(
      counting_model(61),
      61,
      checkpoint = alone,
      devices = 3,
      control = on_thread()
    ),
    "after 3 of its steps"
  )
  expect_equal(counts, rep(2, 61))

  together <- copy(file.path(withr::local_tempdir(), "saved"))
  results <- results_of(start_cluster({
    result <- fit_counting(counting_model(61), 61, checkpoint = !!together)
  }))
  expect_equal(results, rep(list(rep(2, 61)), 2))
})
