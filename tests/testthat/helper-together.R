# Members of fit_together(), and the fits that they stand for.

rows_of <- function(x, rows) {
  if (rlang::is_bare_list(x)) {
    lapply(x, rows_of, rows)
  } else if (!is.null(x)) {
    vctrs::vec_slice(x, rows)
  }
}

# Compares the member in `row` with its reference. `call` has the arguments of fit_together().
expect_member_is_its_fit <- function(fits, row, call, training = NULL, tolerance = 1e-4) {
  member <- fits$.member[[row]]
  setting <- grid_arguments(as.data.frame(fits)[names(call$grid)], row)
  data <- list(call$x, call$y, call$sample_weight)
  training <- training %||% setdiff(seq_len(count_rows(call$x)), member$held_out)
  keras3::set_random_seed(fits$seed[[row]])
  model <- do.call(call$build, setting[intersect(names(setting), names(formals(call$build)))])
  history <- fit_here(
    model,
    rows_of(call$x, training),
    rows_of(call$y, training),
    sample_weight = rows_of(call$sample_weight, training),
    validation_data = if (length(member$held_out)) rows_of(data, member$held_out),
    epochs = setting$epochs %||% call$epochs,
    batch_size = setting$batch_size %||% call$batch_size,
    shuffle = call$shuffle %||% TRUE,
    callbacks = if (!is.null(call$patience)) {
      keras3::callback_early_stopping(patience = call$patience, restore_best_weights = TRUE)
    },
    seed = fits$seed[[row]],
    devices = 1
  )
  expect_same_weights(extract_keras_model(fits[row, ]), model, tolerance)
  testthat::expect_equal(
    member$history,
    history$metrics[names(member$history)],
    tolerance = tolerance
  )
  testthat::expect_setequal(names(member$history), names(history$metrics))
  testthat::expect_identical(fits$loss[[row]], member$history$loss[[fits$epoch[[row]]]])
  if (length(member$held_out)) {
    x <- rows_of(call$x, member$held_out)
    expected <- predict_distributed(model, x, devices = 1, control = on_thread())
    testthat::expect_equal(predict(fits[row, ], x), expected, tolerance = tolerance)
    found <- rows_of(predict(fits[row, ]), member$held_out)
    testthat::expect_equal(found, expected, tolerance = tolerance)
  }
}

together <- function(call, ...) {
  arguments <- c(list(...), call, list(control = on_thread(), devices = 1, seed = 1))
  do.call("fit_together", arguments[!duplicated(names(arguments))])
}

# A small call whose model draws noise and keeps statistics.
plain_call <- function(rates = c(0.01, 0.05)) {
  build <- function(rate) {
    keras3::keras_model_sequential(4) |>
      keras3::layer_dense(5, activation = "tanh") |>
      keras3::layer_batch_normalization() |>
      keras3::layer_dropout(0.2) |>
      keras3::layer_dense(1) |>
      keras3::compile(keras3::optimizer_sgd(rate, momentum = 0.5), "mse")
  }
  x <- numbers(24, 4)
  grid <- data.frame(rate = rates)
  list(build = build, x = x, y = x[, 1], grid = grid, folds = 3, epochs = 4, batch_size = 8)
}

weights_of <- function(fits) lapply(fits$.member, `[`, c("weights", "history", "predictions"))

# A call in which each feature is drawn at random. Of two seeds in a row, one has each feature.
random_together_call <- function(seed) {
  features <- c("two", "layer", "loss", "norm", "dropout", "schedule", "clip", "weights", "average")
  features <- c(features, "patience", "shuffle", "frame", "column", "metric")
  has <- withr::with_seed(seed %/% 2, stats::runif(length(features)) < 0.5) == (seed %% 2 == 0)
  has <- as.list(rlang::set_names(has, features))
  withr::local_seed(seed)
  rows <- sample(20:40, 1)
  x <- matrix(stats::rnorm(rows * 3), rows, dimnames = list(NULL, c("a", "b", "c")))
  y <- x[, 1] + stats::rnorm(rows)
  layer_soft <- keras3::Layer("Soft", call = \(x) x / (1 + keras3::op_abs(x)))
  build <- function(rate, units) {
    inputs <- list(
      main = keras3::keras_input(3, name = "main"),
      side = keras3::keras_input(1, name = "side")
    )
    hidden <- if (has$two) keras3::layer_concatenate(unname(inputs)) else inputs$main
    hidden <- keras3::layer_dense(hidden, units, activation = "tanh")
    hidden <- if (has$norm) keras3::layer_batch_normalization(hidden) else hidden
    hidden <- if (has$layer) layer_soft(hidden) else hidden
    hidden <- if (has$dropout) keras3::layer_dropout(hidden, 0.25) else hidden
    outputs <- list(
      kind = keras3::layer_dense(hidden, 2, activation = "softmax", name = "kind"),
      size = keras3::layer_dense(hidden, 1, name = "size")
    )
    loss <- if (has$loss) \(y, p) keras3::op_mean(keras3::op_abs(y - p)) * 2 else "mse"
    optimizer <- keras3::optimizer_sgd(
      if (has$schedule) keras3::learning_rate_schedule_cosine_decay(rate, 12) else rate,
      momentum = 0.8,
      global_clipnorm = if (has$clip) 0.3,
      use_ema = has$average,
      ema_momentum = 0.7
    )
    if (has$two) {
      losses <- list(kind = "sparse_categorical_crossentropy", size = loss)
      metrics <- if (has$metric) list(kind = "accuracy")
      keras3::compile(keras3::keras_model(inputs, outputs), optimizer, losses, metrics = metrics)
    } else {
      model <- keras3::keras_model(inputs$main, outputs$size)
      keras3::compile(model, optimizer, loss, weighted_metrics = if (has$metric) list("mae"))
    }
  }
  grid <- data.frame(rate = c(0.02, 0.2), units = sample(3:4, 1))
  grid$epochs <- if (has$column) c(3, 6)
  x <- if (has$frame) as.data.frame(x) else x
  list(
    build = build,
    x = if (has$two) list(side = matrix(sin(y)), main = x) else x,
    y = if (has$two) list(size = matrix(y), kind = as.integer(y > 0)) else y,
    sample_weight = if (has$weights) stats::runif(rows),
    grid = grid,
    folds = sample(rep(c("p", "q"), c(9, rows - 9))),
    runs = 2,
    epochs = 5,
    batch_size = sample(c(4, 6, 16), 1),
    shuffle = has$shuffle,
    patience = if (has$patience) 1
  )
}
