test_that("a fit in a child process matches one device, and leaves nothing behind", {
  local_default_cache()
  use_keras()
  model <- small_model(metrics = "mae")
  fit_here(small_model(), cycling(), steps_per_epoch = 1)
  before <- traces_of_fits()

  history <- fit_distributed(
    model,
    cycling(),
    steps_per_epoch = 4,
    epochs = 2,
    validation_data = cycling(),
    validation_steps = 2,
    devices = 3
  )

  expect_equal(traces_of_fits(), before)
  expect_same_weights(model, train_on_each(small_model(), rep(some_batches(), 2)))
  expect_s3_class(history, "keras_training_history")
  expect_named(history$metrics, c("loss", "mae", "val_loss", "val_mae"))
  expect_equal(dim(as.data.frame(history)), c(8, 4))
  expect_s3_class(plot(history), "ggplot")
  expect_equal(
    fit_report(history)[c("status", "steps", "batches_drawn", "restarts", "devices")],
    list(
      status = "completed",
      steps = 8,
      batches_drawn = 8,
      restarts = 0,
      devices = paste0("CPU:", 0:2)
    )
  )
})

test_that("a second call continues, and Keras's own functions work afterwards", {
  use_keras()
  model <- small_model()
  batches <- some_batches()
  fit_here(model, replaying(batches[1:2]))
  fit_here(model, replaying(batches[3:4]))
  fit(model, batches[[1]][[1]], batches[[1]][[2]], shuffle = FALSE)

  reference <- train_on_each(small_model(), c(batches, batches[1]))
  expect_same_weights(model, reference)
  path <- withr::local_tempfile(fileext = ".keras")
  save_model(model, path)
  x <- numbers(3, 4)
  expect_equal(predict(load_model(path), x), predict(reference, x), tolerance = 1e-5)
})

r_parts_model <- function() {
  set_random_seed(1)
  layer_gain <- Layer(
    "Gain",
    build = function(input_shape) self$gain <- self$add_weight(shape(5), "ones"),
    call = function(x) x * self$gain
  )
  schedule <- new_learning_rate_schedule_class(
    "Falling",
    call = \(step) 0.1 / (1 + op_cast(step, "float32"))
  )
  model <- keras_model_sequential(4) |>
    layer_dense(5, activation = \(x) op_tanh(x) * 2, kernel_constraint = \(w) {
      op_clip(w, -0.5, 0.5)
    }) |>
    layer_gain() |>
    layer_lambda(\(x) x + 1) |>
    layer_dense(1)
  compile(
    model,
    optimizer = optimizer_sgd(schedule()),
    loss = \(y, pred) op_abs(op_subtract(y, pred)),
    metrics = custom_metric("bias", \(y, pred) op_mean(op_subtract(pred, y)))
  )
  model
}

test_that("layers, losses, metrics, constraints and schedules written in R train on replicas", {
  use_keras()
  if (on_jax()) {
    model <- r_parts_model()
  } else {
    strategy <- tf_module()$distribute$MirroredStrategy(list("CPU:0", "CPU:1"))
    with(strategy$scope(), model <- r_parts_model())
  }
  reference <- r_parts_model()
  set_weights(reference, get_weights(model))
  batch <- some_batches(7)[[1]]

  history <- fit_distributed(
    model,
    \() batch,
    steps_per_epoch = 1,
    epochs = 3,
    devices = if (on_jax()) 2
  )

  expected <- lapply(1:3, \(i) train_on_batch(reference, batch[[1]], batch[[2]]))
  expect_equal(fit_report()$devices, c("CPU:0", "CPU:1"))
  expect_same_weights(model, reference)
  expect_equal(history$metrics$bias, sapply(expected, `[[`, "bias"), tolerance = 1e-5)
})

test_that("a subclassed model with R steps is built and trained", {
  use_keras()
  build <- function() {
    set_random_seed(1)
    model <- Model(
      "Stepper",
      initialize = function() {
        super$initialize()
        self$dense <- layer_dense(units = 1)
      },
      call = function(x) self$dense(x),
      train_step = as_step(function(model, data) {
        list(last = descend(model, \() op_mean(op_subtract(model(data[[1]]), data[[2]])^2)))
      }),
      test_step = as_step(\(model, data) list(size = op_mean(op_abs(model(data[[1]])))))
    )()
    compile(model, optimizer = "adam", loss = if (on_jax()) "mse")
    model
  }
  model <- build()
  history <- expect_no_warning(
    fit_here(
      model,
      replaying(some_batches()),
      validation_data = replaying(some_batches(5)),
      devices = 3
    )
  )

  reference <- train_on_each(build(), some_batches())
  expect_same_weights(model, reference)
  size <- mean(abs(predict(reference, some_batches(5)[[1]][[1]])))
  expect_equal(history$metrics$val_size, size, tolerance = 1e-5)
})

# A model whose one weight is a number with the batches' numbers as its digits.
# JAX has no doubles by default, but lets a step set a variable from the whole batch.
digit_model <- function() {
  append_digit <- function(model, data) {
    number <- op_mean(data[[1]])
    if (on_jax()) {
      model$digits$assign(model$digits * 10L + op_cast(number, "int32"))
    } else {
      gradient <- -9 * model$digits - op_cast(number, "float64")
      model$optimizer$apply(list(gradient), list(model$digits))
    }
    list(number = number)
  }
  model <- Model(
    "Digits",
    initialize = function() {
      super$initialize()
      type <- if (on_jax()) "int32" else "float64"
      self$digits <- self$add_weight(shape(), "zeros", dtype = type, trainable = !on_jax())
      self$built <- TRUE
    },
    call = function(x) x,
    train_step = as_step(append_digit),
    test_step = as_step(\(model, data) list(number = op_mean(data[[1]])))
  )()
  compile(model, optimizer = optimizer_sgd(1))
  model
}

numbered <- function() {
  i <- 0
  function() list(matrix(i <<- i + 1, 2, 1))
}

for (isolation in c("process", "session")) {
  control <- function(...) fleet_control(isolation = isolation, ...)

  test_that(paste("batches are trained once and in order:", isolation), {
    use_keras()
    model <- digit_model()
    training <- numbered()
    history <- fit_here(
      model,
      training,
      steps_per_epoch = 3,
      epochs = 3,
      validation_data = numbered(),
      validation_steps = 2,
      control = control()
    )
    expect_equal(flat_weights(model), 123456789)
    expect_equal(environment(training)$i, 9)
    expect_equal(history$metrics$val_number, c(2, 4, 6))
  })

  test_that(paste("a generator's error keeps every earlier batch:", isolation), {
    use_keras()
    model <- digit_model()
    batches <- numbered()
    failing <- function() {
      batch <- batches()
      if (batch[[1]][[1]] == 6) rlang::abort("no file", class = "my_error") else batch
    }
    before <- traces_of_fits()
    error <- expect_error(
      fit_distributed(
        model,
        failing,
        steps_per_epoch = 3,
        epochs = 3,
        devices = 2,
        control = control()
      ),
      "batch 6",
      class = "kerasfleet_error_generator"
    )
    expect_s3_class(error$parent, "my_error")
    expect_equal(error$call[[1]], quote(fit_distributed))
    expect_equal(flat_weights(model), 12345)
    expect_equal(fit_report()[c("status", "steps")], list(status = "failed", steps = 5))
    expect_equal(fit_report()$history$metrics$number, 3)
    expect_equal(traces_of_fits(), before)
  })

  test_on_tensorflow(paste("an error in a step is told, and the next fit runs:", isolation), {
    use_keras()
    model <- keras_model_sequential(1) |> layer_embedding(3, 1) |> layer_flatten()
    compile(model, "sgd", "mse")
    bad <- list(matrix(c(0, 0, 0, 7)), numbers(4, 1))
    expect_error(
      fit_here(model, replaying(list(bad)), control = control()),
      "7 is not in",
      class = "kerasfleet_error_trainer"
    )
    expect_equal(fit_report()$restarts, 0)
    fit_here(small_model(), replaying(some_batches()))
    expect_equal(fit_report()$steps, 4)
  })
}

test_that("a handler that jumps out of a fit still leaves whole steps and nothing else", {
  use_keras()
  model <- digit_model()
  batches <- numbered()
  warning_later <- function() {
    if (environment(batches)$i == 4) {
      warning("odd file")
    }
    batches()
  }
  before <- traces_of_fits()
  tryCatch(fit_here(model, warning_later, steps_per_epoch = 3, epochs = 3), warning = identity)
  expect_equal(flat_weights(model), c(123, 1234)[fit_report()$steps - 2])
  expect_equal(traces_of_fits(), before)
})

test_that("a trainer that dies gives its last words, and the model keeps the last snapshot", {
  use_keras()
  model <- digit_model()
  batches <- numbered()
  killing <- function() {
    if (environment(batches)$i == 3) {
      ps::ps_send_signal(trainer_of(), ps::signals()$SIGABRT)
    }
    batches()
  }
  error <- expect_error(
    fit_here(
      model,
      killing,
      steps_per_epoch = 3,
      epochs = 2,
      control = fleet_control(max_restarts = 0)
    ),
    class = "kerasfleet_error_trainer"
  )
  expect_match(conditionMessage(error), "SIGABRT.*Fatal Python error")
  expect_equal(flat_weights(model), 123)
  expect_length(children_of(), 0)
})

test_that("an error in an R layer is the parent of a model error", {
  use_keras()
  model <- keras_model_sequential() |> layer_dense(1)
  compile(model, loss = \(y, pred) rlang::abort("bad loss", class = "my_error"))
  error <- expect_error(fit_here(model, cycling()), "bad loss", class = "kerasfleet_error_model")
  expect_s3_class(error$parent, "my_error")
})

test_that("a bad model or device is refused before a batch is drawn", {
  use_keras()
  never <- function() stop("drawn")
  expect_error(
    fit_distributed(keras_model_sequential(4) |> layer_dense(1), never),
    "not compiled",
    class = "kerasfleet_error_model"
  )
  refused <- function(message, ...) {
    expect_error(fit_here(small_model(), never, ...), message, class = "kerasfleet_error_argument")
  }
  refused("sees 0 GPU", devices = "GPU:0")
  refused("no name like", devices = "fast")
  refused("CPU:3 is not one", devices = 4)
  refused("only works if", validation_split = 0.2)
  refused("can only be given", y = 1:3)
  refused("no callback", callbacks = list("stop"))
})

test_that("a log gets a line for each epoch, and a console gets a bar", {
  use_keras()
  expect_output(
    fit_here(small_model(), replaying(some_batches(c(8, 8))), epochs = 2, verbose = 2),
    "^Epoch 1/2 - 2 steps - [0-9.]+s - [0-9.e-]+ ms/step - loss: [0-9.]+\nEpoch 2/2[^\n]*$"
  )
  withr::local_options(cli.dynamic = TRUE, cli.progress_show_after = 0)
  batches <- cycling()
  slow <- function() {
    Sys.sleep(0.1)
    batches()
  }
  shown <- capture_messages(capture_output(fit_here(
    small_model(),
    slow,
    steps_per_epoch = 15,
    verbose = 1
  )))
  expect_match(paste(shown, collapse = ""), "Epoch 1/1.*/15.*loss: ")
})
