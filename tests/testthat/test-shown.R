# KERASFLEET_SHOWN=1:300 runs the cases with those seeds, in place of a few.
for (seed in eval(str2lang(Sys.getenv("KERASFLEET_SHOWN", "c(sampled(1:30, 1:10), 214)")))) {
  test_that(sprintf("in random call %d, the user's code is shown what Keras shows it", seed), {
    use_keras()
    case <- shown_case(seed)
    theirs <- shown_under(case, is_ours = FALSE)
    expect_no_warning(ours <- shown_under(case, is_ours = TRUE))

    expect_gt(length(theirs$hooks), 0)
    # On TensorFlow, a step for a source of batches is first tried for sequences of any length.
    if (!on_jax() && case$model == "masked" && case$source != "arrays") {
      is_trial <- grepl(if (case$devices == 1) ", any" else "any", ours$shown)
      ours$shown <- ours$shown[!is_trial | ours$shown %in% theirs$shown]
    }
    expect_identical(ours$shown, theirs$shown, info = deparse1(case))
    expect_identical(ours$hooks, theirs$hooks, info = deparse1(case))
    # Keras skips some batches of a generator.
    if (!case$source %in% c("generator", "batch_source")) {
      expect_equal(ours$numbers, theirs$numbers, tolerance = 1e-4, info = deparse1(case))
    }
  })
}

x <- numbers(16, 4)
y <- drop(numbers(16, 1, from = 7))

# Fits two models from `build()` alike, under fit() and on two replicas. Returns our history.
expect_fits_alike <- function(build, ..., theirs = list(...)) {
  reference <- build()
  shared <- list(batch_size = 4, epochs = 2, shuffle = FALSE, verbose = 0)
  expected <- rlang::exec(fit, reference, !!!theirs, !!!shared)
  model <- build()
  history <- rlang::exec(fit_here, model, ..., !!!shared)
  expect_same_weights(model, reference)
  expect_equal(history$metrics$loss, expected$metrics$loss, tolerance = 1e-5)
  invisible(history)
}

test_that("a batch that Keras would fail on is fitted to what the model declares", {
  use_keras()
  joining <- Loss("Joining", call = \(y, pred) op_std(op_concatenate(list(y, pred), -1), -1))
  expect_fits_alike(\() small_model(loss = joining()), x, y, theirs = list(x, matrix(y)))

  new_net <- Model(
    "Net",
    initialize = function(...) {
      super$initialize(...)
      self$top <- keras_model_sequential() |> layer_dense(1)
    },
    call = \(x) self$top(x)
  )
  build <- function() {
    set_random_seed(1)
    model <<- compile(new_net(), "sgd", "mse")
  }
  model <- NULL
  expect_fits_alike(build, as.data.frame(x), data.frame(y), theirs = list(x, y))
  expect_equal(unlist(model$get_build_config()$input_shape) |> utils::tail(1), 4)
})

test_on_tensorflow("code that goes by the static rows runs on one device, and no other code", {
  use_keras()
  dividing <- \(x) layer_lambda(x, \(x) x / (x$shape[[1]] %||% 1))
  summing <- \(y, pred) op_sum((y - pred)^2) / pred$shape[[1]]
  for (build in list(\() small_model(dividing), \() small_model(loss = summing))) {
    expect_message(expect_fits_alike(build, x, y), class = "kerasfleet_message_one_device")
    expect_equal(fit_report()$devices, "CPU:0")
  }
  # Here only the validation, after an epoch on two replicas, is shown a number.
  expect_message(
    expect_fits_alike(\() small_model(dividing), x[-1, ], y[-1], validation_data = list(x, y)),
    class = "kerasfleet_message_one_device"
  )
  looking <- \(x) layer_lambda(x, \(x) op_reshape(x[, 1:4] / x$shape[[2]], c(op_shape(x)[[1]], 4L)))
  expect_no_message(expect_fits_alike(\() small_model(looking), x, y))
  expect_length(fit_report()$devices, 2)
})

test_that("a callback may freeze or unfreeze layers before the first step", {
  use_keras()
  build <- function(frozen) {
    model <- small_model()
    freeze_weights(model, from = frozen, to = frozen)
    model
  }
  reference <- build(3)
  fit(reference, x, y, shuffle = FALSE, batch_size = 4, verbose = 0)
  model <- build(2)
  swap <- callback_lambda(on_train_begin = function(logs) {
    freeze_weights(model, from = 3, to = 3) # This unfreezes the others.
  })
  fit_here(model, x, y, shuffle = FALSE, batch_size = 4, callbacks = swap)
  expect_same_weights(model, reference)
  expect_length(model$optimizer$variables, length(reference$optimizer$variables))
})

test_that("the batch that builds a model for its callbacks is trained once, like any other", {
  use_keras()
  build <- function() {
    set_random_seed(1)
    compile(keras_model_sequential() |> layer_dense(1), "sgd", "mse")
  }
  model <- build()
  fit_here(model, replaying(some_batches()), epochs = 2, callbacks = callback_lambda())
  expect_equal(c(fit_report()$steps, fit_report()$batches_drawn), c(8, 8))
  expect_same_weights(model, train_on_each(build(), rep(some_batches(), 2)))
})

test_on_tensorflow("a model of a strategy's scope is built before its callbacks", {
  use_keras()
  strategy <- tf_module()$distribute$MirroredStrategy(list("CPU:0", "CPU:1"))
  with(
    strategy$scope(),
    model <- compile(keras_model_sequential() |> layer_dense(1), "adam", "mse")
  )
  built <- NULL
  look <- callback_lambda(on_train_begin = \(logs) built <<- c(model$built, model$optimizer$built))
  fit_here(model, replaying(some_batches()), callbacks = look)
  expect_equal(built, c(TRUE, TRUE))
  expect_equal(steps_taken(model), 4)
})

test_that("a metric that a layer updates gets its value, and a matrix stays one", {
  use_keras()
  layer_watch <- Layer(
    "Watch",
    initialize = function(...) {
      super$initialize(...)
      self$power <- metric_mean(name = "power")
    },
    call = function(x) {
      self$power$update_state(op_mean(x^2, axis = -1))
      x
    }
  )
  build <- function() {
    model <- keras_model_sequential(4) |> layer_watch() |> layer_dense(1)
    compile(model, "sgd", "mse", metrics = list(summing_metric("table", NULL)))
  }
  folder <- withr::local_tempdir()
  for (run in c("trained", "loaded")) {
    metrics <- suppressMessages(fit_here(
      build(),
      x,
      y,
      batch_size = 5,
      epochs = 2,
      validation_data = list(2 * x, y),
      checkpoint = folder
    ))$metrics
    expect_equal(c(metrics$power, metrics$val_power), c(1, 1, 4, 4) * mean(x^2), tolerance = 1e-5)
    expect_equal(dim(metrics$table[[2]]), c(2, 2))
  }
})

test_on_jax("a metric whose state a step drops is refused", {
  use_keras()
  new_model <- Model(
    "Dropping",
    initialize = function(...) {
      super$initialize(...)
      self$power <- metric_mean(name = "power")
    },
    call = function(x) x,
    train_step = function(state, data) {
      with(keras$StatelessScope(), self$power$update_state(data[[1]]))
      tuple(list(power = self$power$result()), tuple(state))
    }
  )
  expect_error(fit_here(compile(new_model()), x, y), "`power`", class = "kerasfleet_error_model")
})

test_on_jax("ids that do not fit 32 bits are refused, and arrive whole with 64", {
  script <- start_script(env = c(JAX_ENABLE_X64 = "true"), {
    id <- keras_input(1, dtype = "int64")
    predicted <- predict_distributed(keras_model(id, op_mod(id, 1000L)), matrix(3e9 + 1:4))
    stopifnot(predicted == 1:4)
  })
  use_keras()
  ids <- matrix(3e9 + 1:4)
  for (dtype in c("int64", "float32")) {
    id <- keras_input(1, dtype = dtype)
    wide <- reticulate::np_array(ids, "int64")
    for (data in c(list(wide, replaying(list(wide * 0L, wide))), if (dtype == "int64") list(ids))) {
      expect_error(
        predict_distributed(keras_model(id, id + id), data, control = on_thread()),
        "JAX_ENABLE_X64",
        class = "kerasfleet_error_batch"
      )
    }
  }
  expect_script_succeeds(script)
})

test_that("large ids in doubles stay exact for a model whose own code sees the batch", {
  use_keras()
  id <- keras_input(1, dtype = "int32")
  model <- Model("Own", call = \(x) super$call(x))(id, op_mod(id, 1000L))
  batches <- list(matrix(1:2 + 0), matrix(1e9 + 1:2))
  predicted <- predict_distributed(model, replaying(batches), control = on_thread())
  expect_equal(c(predicted), c(1, 2, 1, 2))
})

test_that("preprocess_samples() gets text as a KerasHub task's fit() gives it", {
  use_keras()
  code <- c(
    "import keras, numpy as np",
    "def lengths(text):",
    "    if not isinstance(text, list):",
    "        text = [item.decode() for item in text.numpy()]  # a tensor, and no NumPy array",
    "    assert all(type(item) is str for item in text)",
    "    return list(map(len, text))",
    "class Task(keras.Model):",
    "    def call(self, x): return x",
    "    def preprocess_samples(self, x):",
    "        return np.array(list(map(lengths, x if isinstance(x, tuple) else [x])), 'float32').T"
  )
  task <- reticulate::py_run_string(paste(code, collapse = "\n"))$Task()
  lengths_of <- function(x) predict_distributed(task, x, devices = 1, control = on_thread())
  a <- c("one", "three", "eleven")
  b <- c("x", "yy", "zzzz")
  for (x in list(a, as.list(a), reticulate::r_to_py(a), replaying(list(a)))) {
    expect_equal(lengths_of(x), matrix(nchar(a)))
  }
  for (rows in list(1:3, 2)) {
    pair <- list(a[rows], b[rows])
    for (x in list(pair, as_tuple(pair), replaying(list(list(as_tuple(pair)))))) {
      expect_equal(lengths_of(x), cbind(nchar(a[rows]), nchar(b[rows])))
    }
  }
})

test_that("a stateful model is told the number of rows that it needs", {
  use_keras()
  model <- keras_model_sequential(input_batch_size = 4, input_shape = c(5, 2)) |>
    layer_lstm(3, stateful = TRUE)
  expect_error(
    predict_distributed(model, numbers(24, 5, 2), devices = 1, control = on_thread()),
    "built for \\(4, 5, 2\\)",
    class = "kerasfleet_error_batch"
  )
})
