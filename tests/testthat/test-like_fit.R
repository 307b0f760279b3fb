sample_on("tensorflow")

use_keras()

x <- numbers(20, 4) * (numbers(20, 4, from = 99) > 0)
y <- numbers(20, 1, from = 7)
rows <- split(1:20, rep(1:3, c(8, 8, 4)))

fit_plainly <- function(model, ...) {
  fit(model, ..., shuffle = FALSE, verbose = 0, view_metrics = FALSE)
}

test_that("a sparse matrix trains as its dense twin does, from every source", {
  skip_if_not_installed("Matrix")
  reference <- small_model()
  fit_plainly(reference, x, y, batch_size = 8)
  sparse <- Matrix::Matrix(x, sparse = TRUE)
  batches <- lapply(unname(rows), \(i) list(sparse[i, ], y[i, ]))
  sources <- list(
    list(sparse, y, batch_size = 8, shuffle = FALSE),
    list(replaying(batches)),
    list(batch_source(\(i, epoch) batches[[i]], n = 3, workers = 1)),
    list(tfdatasets::dataset_map(generator_dataset(replaying(batches)), \(x, y) list(x, y)))
  )
  for (source in sources) {
    model <- small_model()
    rlang::exec(fit_here, model, !!!source)
    expect_same_weights(model, reference)
  }
})

test_that("sparse matrices that leave values out are read whole", {
  skip_if_not_installed("Matrix")
  model <- small_model()
  matrices <- list(
    Matrix::Diagonal(4),
    Matrix::forceSymmetric(Matrix::Matrix(x[1:4, ], sparse = TRUE)),
    Matrix::sparseMatrix(c(1, 3), c(2, 4), dims = c(4, 4)),
    Matrix::sparseMatrix(integer(), integer(), x = double(), dims = c(4, 4))
  )
  dense <- do.call(rbind, lapply(matrices, \(m) as.matrix(m) + 0))
  expect_equal(
    predict_distributed(model, replaying(matrices), devices = 2, control = on_thread()),
    predict(model, dense, verbose = 0),
    tolerance = 1e-5
  )
})

test_that("a sparse matrix is never dense as a whole", {
  skip_if_not_installed("Matrix")
  # Dense, this would take 800 GB.
  huge <- Matrix::sparseMatrix(1:8, 1:8, x = 1, dims = c(1e6, 1e5))
  model <- keras_model_sequential(1e5) |> layer_dense(1)
  expect_equal(
    predict_distributed(model, huge, batch_size = 8, steps = 1, devices = 2, control = on_thread()),
    predict(model, as.matrix(huge[1:8, ]), verbose = 0),
    tolerance = 1e-5
  )
})

test_that("text is preprocessed once, from a vector or a generator, and through a restart", {
  calls <- 0
  tokens <- function(text) {
    characters <- tf_module()$strings$unicode_decode(text, "UTF-8")
    characters$to_tensor(shape = list(NULL, 4L)) / 100L
  }
  new_task <- Model("Task", preprocess_samples = function(x, y = NULL) {
    calls <<- calls + 1
    if (is.null(y)) tokens(x) else reticulate::tuple(tokens(x), y)
  })
  task <- function() {
    plain <- small_model()
    compile(new_task(plain$input, plain$output), "adam", "mse")
  }
  text <- paste0(letters[1:20], c("\u00e9", "long"))
  reference <- small_model()
  fit_plainly(reference, tokens(text), y, batch_size = 8)

  for (data in list(text, as.list(text))) {
    model <- task()
    fit_here(model, data, y, batch_size = 8, shuffle = FALSE)
    expect_same_weights(model, reference)
  }
  expect_equal(
    predict_distributed(model, replaying(list(text[1])), devices = 2, control = on_thread()),
    predict(reference, tokens(list(text[1])), verbose = 0),
    tolerance = 1e-5
  )

  skip_on_os("windows")
  calls <- 0
  next_batch <- replaying(lapply(rows, \(i) list(text[i], y[i, ])))
  killing <- function() {
    if (calls == 2) {
      ps::ps_kill(trainer_of())
    }
    next_batch()
  }
  model <- task()
  control <- fleet_control(isolation = "process")
  expect_message(fit_here(model, killing, control = control), class = "kerasfleet_message")
  expect_same_weights(model, reference)
  expect_equal(calls, 3)
})

test_in_full("Keras's limits on epochs and steps hold", {
  config_set_max_epochs(3L)
  config_set_max_steps_per_epoch(2L)
  withr::defer({
    keras$config$set_max_epochs(NULL)
    keras$config$set_max_steps_per_epoch(NULL)
  })
  dataset <- tfdatasets::tensor_slices_dataset(list(x, y)) |> tfdatasets::dataset_batch(4)
  cases <- list(
    list(x, y, batch_size = 4, validation_data = list(x, y)),
    list(x, y, batch_size = 8),
    list(x, y, batch_size = 20),
    list(x, y, steps_per_epoch = 5),
    list(dataset, validation_data = dataset)
  )
  for (case in cases) {
    reference <- small_model()
    expected <- rlang::exec(fit_plainly, reference, !!!case, epochs = 5)
    model <- small_model()
    history <- suppressMessages(rlang::exec(fit_here, model, !!!case, epochs = 5, shuffle = FALSE))
    expect_equal(steps_taken(model), steps_taken(reference))
    expect_equal(history$metrics, expected$metrics, tolerance = 1e-5)
  }
})

test_that("values that fit() accepts mean the same", {
  np <- reticulate::import("numpy", convert = FALSE)
  cases <- list(
    list(validation_split = NULL, initial_epoch = 0, batch_size = np$int64(8L), epochs = 2),
    list(steps_per_epoch = 3, validation_data = reticulate::tuple(x, y), validation_steps = 2),
    list(validation_split = 0.25, validation_freq = list(1L, 3L), epochs = 3, callbacks = list())
  )
  for (case in cases) {
    reference <- small_model()
    rlang::exec(fit_plainly, reference, x, y, !!!case)
    model <- small_model()
    rlang::exec(fit_here, model, x, y, !!!case, shuffle = 0)
    expect_same_weights(model, reference)
  }
})

test_on_tensorflow("NumPy arrays and tensors keep their type on the way through R", {
  net <- Model("Net", call = \(x) tf_module()$image$convert_image_dtype(x, "float32"))
  pixels <- reticulate::np_array(matrix(1:20 * 12, 5), "uint8")
  expected <- predict(net(), pixels, verbose = 0)
  for (data in list(pixels, tf_module()$constant(pixels), replaying(list(list(pixels))))) {
    predicted <- predict_distributed(net(), data, devices = 2, control = on_thread())
    expect_equal(predicted, expected, tolerance = 1e-5)
  }
})

test_that("a batch size with a dataset gets a warning", {
  dataset <- tfdatasets::tensor_slices_dataset(list(x, y)) |> tfdatasets::dataset_batch(8)
  expect_warning(
    fit_here(small_model(), dataset, batch_size = 4),
    class = "kerasfleet_warning_batch_size"
  )
})

test_that("under tfruns, a missing TensorBoard costs only its logs", {
  modules <- reticulate::import("sys", convert = FALSE)$modules
  hiding <- reticulate::import("unittest.mock", convert = FALSE)$patch$dict(
    modules,
    list(tensorboard.summary.v2 = NULL)
  )
  withr::local_dir(withr::local_tempdir())
  writeLines("fit_here(model, x, y, shuffle = FALSE)", "train.R")
  model <- small_model()
  here <- environment()
  said <- with(hiding, {
    capture_messages(tfruns::training_run("train.R", echo = FALSE, view = FALSE, envir = here))
  })
  expect_length(grep("no TensorBoard logs", said), 1)
  expected <- fit_plainly(small_model(), x, y)
  expect_equal(tfruns::ls_runs()$metric_loss, expected$metrics$loss, tolerance = 1e-3)
})
