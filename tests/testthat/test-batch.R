sample_on("tensorflow")

# The weights after one epoch of `batches`, on two replicas.
trained_on <- function(batches, build = small_model, ...) {
  model <- build()
  fit_here(model, replaying(batches), ...)
  flat_weights(model)
}

expect_batch_error <- function(batch, message, build = small_model, good = some_batches(3), ...) {
  model <- build()
  error <- expect_error(
    fit_here(model, replaying(c(good, list(batch))), ...),
    class = "kerasfleet_error_batch"
  )
  text <- gsub("\\s+", " ", conditionMessage(error))
  expect_match(text, sprintf("Batch %d of the training data", length(good) + 1))
  expect_match(text, message)
  expect_equal(steps_taken(model), length(good))
}

test_that("every way of writing a batch trains like the clean float matrix", {
  use_keras()
  x <- matrix(c(0, 1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 0), 3)
  y <- matrix(c(1, 0, 1))
  as_mode <- function(values, mode) `storage.mode<-`(values, mode)
  batches <- list(
    list(x, as.vector(y)),
    list(as_mode(x, "integer"), as_mode(y, "integer")),
    list(x > 0, y > 0),
    list(array(as.raw(x), dim(x)), as.raw(y)),
    list(as.data.frame(x), data.frame(y)),
    list(tibble::as_tibble(as.data.frame(x)), y),
    list(y = y, x = x),
    list(X = x, Y = y),
    list(features = x, labels = y),
    list(y = y, x),
    list(sample_weight = rep(1, 3), Y = y, x = x),
    list(list(x), list(y), NULL),
    list(reticulate::np_array(x), y),
    list(op_convert_to_tensor(x), reticulate::np_array(y)),
    reticulate::tuple(x, y)
  )
  expect_equal(
    trained_on(batches),
    trained_on(rep(list(list(x, y)), length(batches))),
    tolerance = 1e-6
  )
})

test_that("batches may have any number of rows, and R may drop the dimension of one", {
  use_keras()
  for (first in c(3, 129)) {
    batches <- some_batches(c(first, first * 100, 2, 1, 1))
    reference <- train_on_each(small_model(), batches)
    batches[[5]] <- lapply(batches[[5]], function(part) part[1, ])
    expect_equal(trained_on(batches), flat_weights(reference), tolerance = 1e-5)
  }
})

test_on_tensorflow("class labels and large token ids keep their values", {
  use_keras()
  ids <- 2^24 + 1:4
  build <- function() {
    set_random_seed(1)
    model <- keras_model_sequential(1, input_dtype = "int64") |>
      layer_integer_lookup(vocabulary = as.integer(ids), output_mode = "one_hot") |>
      layer_dense(3, activation = "softmax", kernel_initializer = "zeros")
    compile(model, loss = "sparse_categorical_crossentropy", optimizer = "sgd")
    model
  }
  labels <- c(0L, 2L, 1L, 2L)
  batches <- list(list(ids, labels), list(as.integer(ids), as.double(labels)))
  reference <- train_on_each(build(), rep(list(list(matrix(as.integer(ids)), array(labels))), 2))
  expect_equal(trained_on(batches, build), flat_weights(reference), tolerance = 1e-6)
})

test_on_tensorflow("text arrives the same in any declared encoding", {
  use_keras()
  build <- function() {
    set_random_seed(1)
    model <- keras_model_sequential(1, input_dtype = "string") |>
      layer_text_vectorization(vocabulary = c("caf\u00e9", "tea"), output_mode = "multi_hot") |>
      layer_dense(1)
    compile(model, loss = "mse")
    model
  }
  text <- c("caf\u00e9", "tea caf\u00e9", "tea")
  latin <- iconv(text, "UTF-8", "latin1")
  expected <- train_on_each(build(), list(list(op_array(matrix(text), "string"), matrix(1:3 + 0))))
  expect_equal(trained_on(list(list(latin, 1:3)), build), flat_weights(expected), tolerance = 1e-6)
  expect_batch_error(list(c("tea", NA), 1:2), "`x\\[2\\]` is NA", build, list(list(text, 1:3)))
})

two_way_model <- function() {
  set_random_seed(1)
  inputs <- list(keras_input(1, name = "age"), keras_input(1, name = "dose"))
  joined <- layer_concatenate(inputs)
  model <- keras_model(
    inputs,
    list(layer_dense(joined, 1, name = "up"), layer_dense(joined, 1, name = "down"))
  )
  compile(model, loss = list("mse", "mae"), optimizer = "sgd")
  model
}

test_that("several inputs and outputs are matched by name, else by position", {
  use_keras()
  v <- lapply(1:4, function(i) numbers(5, 1, from = 10 * i))
  clean <- list(v[1:2], v[3:4])
  batches <- list(
    clean,
    list(list(dose = v[[2]], age = v[[1]]), list(down = v[[4]], up = v[[3]])),
    list(data.frame(id = "a", dose = v[[2]], age = v[[1]]), data.frame(down = v[[4]], up = v[[3]]))
  )
  reference <- two_way_model()
  fit(reference, clean[[1]], clean[[2]], epochs = 3, shuffle = FALSE)
  expect_warning(weights <- trained_on(batches, two_way_model), "`x\\$id`")
  expect_equal(weights, flat_weights(reference), tolerance = 1e-6)
  expect_batch_error(
    list(list(age = v[[1]], doze = v[[2]]), v[3:4]),
    "`doze`.*age, dose",
    two_way_model,
    list(clean)
  )
})

test_on_tensorflow("sequences may change in length without a new trace", {
  use_keras()
  traces <- 0
  build <- function() {
    set_random_seed(1)
    model <- keras_model_sequential(c(NA, 2)) |> layer_gru(2, return_sequences = TRUE)
    compile(model, loss = function(y, pred) {
      traces <<- traces + 1
      op_square(y - pred)
    })
    model
  }
  batches <- lapply(c(3, 6, 1, 4), function(n) list(numbers(3, n, 2), numbers(3, n, 2, from = 9)))
  weights <- trained_on(batches, build)
  expect_equal(traces, 1)
  expect_equal(weights, flat_weights(train_on_each(build(), batches)), tolerance = 1e-5)
})

test_that("an ambiguous vector asks for drop = FALSE", {
  use_keras()
  model <- keras_model_sequential(list(NULL)) |> layer_embedding(9, 2)
  expect_error(
    predict_distributed(model, \() 1:3, steps = 1, control = on_thread()),
    "drop = FALSE",
    class = "kerasfleet_error_batch"
  )
})

test_that("an array that is changed in place is trained as it was when returned", {
  use_keras()
  buffer <- reticulate::import("numpy", convert = FALSE)$zeros(list(4L, 4L))
  i <- 0
  reusing <- function() {
    buffer$fill(i <<- i + 1)
    list(buffer, rep(1, 4))
  }
  model <- small_model()
  fit_here(model, reusing, steps_per_epoch = 4)
  batches <- lapply(1:4, function(i) list(matrix(i, 4, 4) + 0, matrix(1, 4)))
  expect_same_weights(model, train_on_each(small_model(), batches))
})

test_that("a bad batch is an error that says what came and keeps the steps before it", {
  use_keras()
  x <- numbers(3, 4)
  y <- numbers(3, 1)
  expect_batch_error(list(x[0, ], y[0]), "`x` has no rows")
  expect_batch_error(list(x, y[1:2]), "`x` has 3, `y` has 2")
  expect_batch_error(list(x[, 1:3], y), "shape \\(3, 3\\).*expects \\(any, 4\\)")
  expect_batch_error(list(x, x), "`y` has shape \\(3, 4\\).*\\(any, 1\\)")
  expect_batch_error(x, "must be a list")
  expect_batch_error(list(x), "no `y`")
  expect_batch_error(list(x, factor(1:3)), "as.integer\\(y\\) - 1L")
  expect_batch_error(list(data.frame(x[, 1:3], site = "a"), y), "`site`.* text", good = list())
  expect_batch_error(
    list(data.frame(x[, 1:3], site = factor(1)), y),
    "`site`.* factor",
    good = list()
  )
  expect_batch_error(list(replace(x, 6, NA), y), "`x\\[3, 2\\]` is NA", good = list())
  expect_batch_error(list(x, c(1, NaN, 1)), "`y\\[2\\]` is NaN", good = list())
  expect_batch_error(list(x, c(1L, 1L, NA)), "`y\\[3\\]` is NA", good = list())
  expect_batch_error(list(replace(x > 0, 1, NA), y), "`x\\[1, 1\\]` is NA", good = list())
  expect_batch_error(list(tf_module()$sparse$from_dense(x), y), "sparse", good = list())
  expect_batch_error(list(mean, y), "not a function", good = list())
  expect_error(
    fit_here(small_model(), x, y, validation_data = \() list(x, 1:2), validation_steps = 1),
    "Batch 1 of the validation data",
    class = "kerasfleet_error_batch"
  )
})

test_that("NULL or coro's end closes an epoch, and an early one stops the fit", {
  use_keras()
  model <- small_model()
  history <- fit_here(model, replaying(some_batches()), epochs = 2)
  expect_equal(c(steps_taken(model), length(history$metrics$loss)), c(8, 2))

  once <- coro::generator(function() {
    for (batch in some_batches()) {
      coro::yield(batch)
    }
  })
  expect_warning(
    history <- fit_here(model, once(), epochs = 3),
    class = "kerasfleet_warning_exhausted"
  )
  expect_equal(c(steps_taken(model), length(history$metrics$loss)), c(12, 1))

  expect_warning(
    history <- fit_here(model, replaying(some_batches()), steps_per_epoch = 3.9, epochs = 3),
    "1 of 3 steps",
    class = "kerasfleet_warning_exhausted"
  )
  expect_equal(c(steps_taken(model), length(history$metrics$loss)), c(16, 2))
  expect_equal(fit_report()$status, "stopped")
  expect_error(fit_here(model, \() NULL), "first batch", class = "kerasfleet_error_batch")
})

test_that("one generator can serve both ways, and do what R functions do", {
  use_keras()
  model <- small_model()
  folder <- withr::local_tempdir()
  batches <- some_batches(rep(3, 6))
  Map(saveRDS, batches, file.path(folder, 1:6))
  consuming <- function() {
    path <- dir(folder, full.names = TRUE)[[1]]
    on.exit(unlink(path))
    set.seed(1)
    predict(model, numbers(2, 4), verbose = 0)
    if (basename(path) == "2") {
      warning("odd file")
    }
    cat("read")
    readRDS(path)
  }
  expect_output(expect_warning(
    fit_here(
      model,
      consuming,
      steps_per_epoch = 2,
      epochs = 2,
      validation_data = consuming,
      validation_steps = 1
    ),
    "odd file"
  ))
  expect_same_weights(model, train_on_each(small_model(), batches[c(1, 2, 4, 5)]))
  expect_length(dir(folder), 0)
})

test_that("a fit leaves the session's random stream alone", {
  use_keras()
  model <- small_model(\(x) layer_dropout(x, 0.5))
  noisy <- batch_source(\(i, epoch) list(matrix(rnorm(8), 2), rnorm(2)), 2)
  before <- .Random.seed
  fit_here(model, numbers(9, 4), numbers(9), validation_data = noisy, control = fleet_control())
  expect_identical(.Random.seed, before)
})

test_that("any nesting, type and shape reaches the step with the values and axes it had", {
  use_keras()
  leaf <- function(rows) {
    shape <- c(rows, sample(c(1:3, 40), sample(0:3, 1), replace = TRUE))
    values <- sample(c(0:200, NA), prod(shape), replace = TRUE)
    array(
      switch(sample(4, 1), values / 4, values, values > 99, as.raw(pmax(values, 0, na.rm = TRUE))),
      shape
    )
  }
  nest <- function(rows, depth) {
    if (depth == 0 || runif(1) < 0.3) {
      return(leaf(rows))
    }
    parts <- replicate(sample(3, 1), nest(rows, depth - 1), simplify = FALSE)
    if (runif(1) < 0.5) rlang::set_names(parts, letters[seq_along(parts)]) else parts
  }
  as_doubles <- function(x) {
    rapply(list(x), \(v) array(replace(as.double(v), is.na(v), NaN), dim(v)), how = "list")
  }
  echo <- if (on_jax()) {
    Model(
      "Echo",
      call = function(x) x,
      predict_step = function(state, data) tuple(data[[1]], state[[2]])
    )
  } else {
    Model("Echo", predict_step = function(data) data[[1]])
  }
  for (seed in 1:12) {
    x <- withr::with_seed(seed, nest(sample(c(1, 5, 70), 1), 2))
    came <- predict_distributed(
      echo(),
      \() list(x),
      steps = 1,
      devices = 2,
      control = on_thread(allow_na = TRUE)
    )
    expect_identical(as_doubles(came), as_doubles(x))
  }
})
