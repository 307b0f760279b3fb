sample_on("jax")

# Twenty batches of five rows. Those at the `bad` places have an infinity in their fourth row.
batches_with <- function(bad) {
  batches <- some_batches(rep(5, 20))
  for (place in bad) {
    batches[[place]][[1]][4, 2] <- Inf
  }
  batches
}

indexed <- function(batches, ...) batch_source(\(i, epoch) batches[[i]], length(batches), ...)

expect_divergence <- function(code, text = NULL) {
  testthat::expect_error(code, text, class = "kerasfleet_error_divergence")
}

test_guarantee(
  "work is kept",
  "a fit stops just before its first bad step, and says where that is",
  {
    use_keras()
    local_fleet()
    batches <- c(batches_with(NULL), batches_with(c(13, 14)))
    good <- fragile_model()
    fit_here(good, replaying(batches[1:32]), control = fleet_control())
    sources <- list(
      replaying(batches),
      lapply(1:2, \(part) joined(batches)[[part]])
    )
    for (source in sources) {
      model <- fragile_model()
      data <- if (is.function(source)) {
        list(source, steps_per_epoch = 20, epochs = 3)
      } else {
        c(source, batch_size = 5, steps_per_epoch = 20, epochs = 3, shuffle = FALSE)
      }
      expect_divergence(
        rlang::exec(fit_here, model, !!!data, control = fleet_control()),
        sprintf(
          "step 33, in epoch 2.*NaN or Inf in row %s `x`.*its gradient is not",
          if (is.function(source)) "4 of the batch's" else "164 of"
        )
      )
      expect_identical(result_of(model)[1:2], result_of(good)[1:2])
      report <- fit_report()
      expect_identical(
        report[c("status", "steps", "restarts")],
        list(status = "failed", steps = 32L, restarts = 0L)
      )
      expect_length(report$history$metrics$loss, 1)
      found <- report$divergence
      expect_identical(found[c("epoch", "step", "rows")], list(epoch = 2L, step = 33L, rows = 4L))
      expect_null(found$layer) # The first layer's tanh keeps its output finite.
      expect_equal(found$batch, batches[[33]], tolerance = 1e-6)
    }
  }
)

test_that("a fit that skips bad batches is one that never had them", {
  use_keras()
  bad <- c(1, 7, 8, 20)
  for (callbacks in list(NULL, callback_terminate_on_nan())) {
    model <- fragile_model()
    control <- on_thread(on_nan = "skip")
    expect_message(
      fit_here(
        model,
        indexed(batches_with(bad)),
        epochs = 2,
        callbacks = callbacks,
        control = control
      ),
      "Step 1 was left out"
    )
    report <- fit_report()
    reference <- fragile_model()
    history <- fit_here(reference, indexed(batches_with(NULL)[-bad]), epochs = 2)
    expect_identical(result_of(model, report$history), result_of(reference, history))
    expect_identical(report$incidents$step, as.integer(c(bad, bad + 20)))
    expect_identical(
      report[c("status", "steps", "restarts")],
      list(status = "completed", steps = 32L, restarts = 0L)
    )
    expect_null(report$divergence)
  }
})

test_that("skipping ends at ten in a row, and `continue` trains on as fit() does", {
  use_keras()
  model <- small_model()
  skipping <- \(bad) {
    fit_here(model, indexed(batches_with(bad)), control = on_thread(on_nan = "skip"))
  }
  expect_divergence(suppressMessages(skipping(3:15)), "step 12, .*10 such steps in a row")
  expect_same_weights(model, train_on_each(small_model(), batches_with(NULL)[1:2]))

  fit_here(model, indexed(batches_with(3)), control = on_thread(on_nan = "continue"))
  expect_identical(fit_report()$steps, 20L)
  expect_true(anyNA(flat_weights(model)))
  expect_error(fleet_control(on_nan = "ignore"), class = "kerasfleet_error_argument")
})

test_that("the layer, the loss, the gradient and the update are told apart", {
  use_keras()
  local_patient_search()
  x <- abs(numbers(6, 4)) + 1
  y <- numbers(6, 1)
  diverge <- function(model, x, text) {
    before <- flat_weights(model)
    expect_divergence(fit_here(model, x, y, shuffle = FALSE, devices = 1), text)
    expect_identical(flat_weights(model), before)
    fit_report()$divergence[c("rows", "layer")]
  }
  with_log <- keras_model_sequential(4) |>
    layer_batch_normalization(center = FALSE, name = "scale") |>
    layer_lambda(\(x) op_log(x + 2), name = "logarithm") |>
    layer_dense(1)
  compile(with_log, "sgd", "mse")
  found <- diverge(with_log, replace(x, 5, -1e3), "`logarithm` is the first layer.*in row 5")
  expect_identical(found, list(rows = 5L, layer = "logarithm"))

  y[c(2, 6)] <- 0
  found <- diverge(
    small_model(loss = \(y, pred) op_square(pred / y)),
    x,
    "the loss is not in rows 2, 6"
  )
  expect_identical(found, list(rows = c(2L, 6L), layer = NULL))

  root <- \(y, pred) op_sqrt(op_square(pred * y))
  expect_identical(diverge(small_model(loss = root), x, "its gradient is not")$rows, c(2L, 6L))

  huge <- small_model(loss = \(y, pred) pred * 1e30, optimizer = optimizer_sgd(1e30))
  diverge(huge, x, "the update is not.*Lower the learning rate")
})

test_that("the script goes on from before the bad step with a lower rate", {
  use_keras()
  x <- scale(as.matrix(mtcars[2:5]))
  for (callbacks in list(NULL, callback_terminate_on_nan())) {
    folder <- withr::local_tempdir()
    script <- function(rate, ...) {
      set_random_seed(1)
      model <- keras_model_sequential(4) |> layer_dense(8) |> layer_dense(1)
      compile(model, optimizer_sgd(rate), "mse")
      heard <- hearing(fit_here(
        model,
        x,
        mtcars$mpg,
        batch_size = 16,
        epochs = 9,
        checkpoint = folder,
        callbacks = callbacks,
        ...
      ))
      c(heard, list(model = model, report = fit_report()))
    }
    reticulate::py_capture_output(first <- script(0.3))
    step <- first$report$divergence$step
    expect_gt(step, 2)
    expect_match(toString(c(first$said, format(first$value$body))), "Lower the learning rate")
    expect_identical(inherits(first$value, "kerasfleet_error_divergence"), is.null(callbacks))
    if (!is.null(callbacks)) {
      expect_identical(utils::tail(first$value$metrics$loss, 1), NaN)
    }
    stored <- clone_model(first$model)
    load_checkpoint(stored, folder)
    expect_identical(flat_weights(stored), flat_weights(first$model))
    expect_true(all(is.finite(flat_weights(stored))))
    expect_identical(steps_taken(first$model), step - 1L)

    # The same rate meets the same step, whose number counts those of the earlier run.
    reticulate::py_capture_output(expect_identical(script(0.3)$report$divergence$step, step))
  }

  # Weights that have grown for some steps are beyond saving, so here the rate alone is at fault.
  folder <- withr::local_tempdir()
  script <- function(rate) {
    model <- small_model(loss = \(y, pred) op_abs(pred) * y, optimizer = optimizer_sgd(rate))
    y <- rep(c(0, 1e20), c(16, 16))
    fit_here(model, x, y, batch_size = 4, shuffle = FALSE, checkpoint = folder)
  }
  expect_divergence(script(1e20), "step 5,")
  heard <- hearing(script(1e-22))
  expect_match(toString(heard$said), "after 4 of its steps")
  expect_identical(fit_report()[c("status", "steps")], list(status = "completed", steps = 4L))
})

test_that("an overflow that loss scaling absorbs, and a NaN metric, are no divergence", {
  use_keras()
  scaled <- optimizer_loss_scale(optimizer_sgd(0.1), initial_scale = 2^120)
  broken <- custom_metric("broken", \(y, pred) op_log(-op_abs(y) - 1))
  model <- small_model(optimizer = scaled, metrics = list(broken))
  expect_no_message(history <- fit_here(model, indexed(batches_with(3)), verbose = 0))
  expect_identical(fit_report()[c("status", "steps")], list(status = "completed", steps = 20L))
  expect_true(is.nan(history$metrics$broken))
})

test_in_full("a bad batch is found under accumulation, batch hooks and a killed trainer", {
  use_keras()
  accumulating <- \() small_model(optimizer = optimizer_sgd(0.1, gradient_accumulation_steps = 3L))
  model <- accumulating()
  expect_divergence(fit_here(model, indexed(batches_with(4))), "step 4,")

  ends <- 0
  hooks <- callback_lambda(on_train_batch_end = function(batch, logs) ends <<- ends + 1)
  model <- small_model()
  expect_divergence(fit_here(model, indexed(batches_with(4)), callbacks = hooks), "step 4,")
  expect_identical(c(ends, steps_taken(model)), c(3, 3))

  batches <- batches_with(c(4, 15))
  source <- batch_source(n = 20, function(i, epoch) {
    if (epoch == 2 && i == 16) {
      ps::ps_kill(trainer_of())
    }
    batches[[i]]
  })
  model <- small_model()
  suppressMessages(fit_here(model, source, epochs = 2, control = fleet_control(on_nan = "skip")))
  expect_identical(fit_report()$restarts, 1L)
  expect_same_weights(model, train_on_each(small_model(), rep(batches[-c(4, 15)], 2)))
})

test_in_full("the workers of a cluster stop together, or skip together", {
  workers <- start_cluster(size = 2, {
    batches <- some_batches(rep(4, 12))
    batches[[6]][[1]][1, 1] <- Inf
    source <- batch_source(\(i, epoch) batches[[i]], 12)
    together <- function(places) lapply(places, \(step) joined(batches[2 * step - 1:0]))
    model <- small_model()
    error <- tryCatch(fit_distributed(model, source, devices = 1), error = identity)
    stopifnot(inherits(error, "kerasfleet_error_divergence"), fit_report()$divergence$step == 3)
    expect_same_weights(model, train_on_each(small_model(), together(1:2)))
    model <- small_model()
    fit_distributed(
      model,
      source,
      devices = 1,
      epochs = 2,
      control = fleet_control(on_nan = "skip")
    )
    expect_same_weights(model, train_on_each(small_model(), together(rep(c(1:2, 4:6), 2))))
  })
  lapply(workers, expect_script_succeeds)
})

test_that("a step that overflows the optimizer is the bad one, and its row of `y` is named", {
  use_keras()
  x <- numbers(32, 4)
  y <- replace(numbers(32, 1), 10, 1e22)
  model <- small_model()
  expect_divergence(fit_here(model, x, y, batch_size = 4, seed = 1), "in row 10 of `y`")
  found <- fit_report()$divergence
  expect_identical(found$data_rows, 10L)
  expect_equal(found$batch[[2]][found$rows], 1e22, tolerance = 1e-6)
  expect_identical(steps_taken(model), found$step - 1L)
  expect_true(all(is.finite(result_of(model)$slots)))

  model <- small_model()
  skipping <- on_thread(on_nan = "skip")
  suppressMessages(fit_here(model, x, y, batch_size = 4, shuffle = FALSE, control = skipping))
  reference <- small_model()
  fit_here(reference, x[-(9:12), ], y[-(9:12), , drop = FALSE], batch_size = 4, shuffle = FALSE)
  expect_identical(result_of(model)[1:2], result_of(reference)[1:2])
})

test_that("loss scaling that cannot help is a divergence, however short the fit", {
  use_keras()
  x <- numbers(40, 4)
  y <- numbers(40, 1)
  unscaled <- x
  unscaled[, 2] <- x[, 2] + 1e5
  for (case in list(list(10, "stop"), list(10, "skip"), list(1, "stop"))) {
    set_random_seed(1)
    model <- keras_model_sequential(4) |>
      layer_dense(5, "relu", dtype = "mixed_float16", name = "first") |>
      layer_dense(1) |>
      compile(optimizer_loss_scale(optimizer_sgd(0.01)), "mse")
    before <- flat_weights(model)
    fitting <- function(x) {
      control <- on_thread(on_nan = case[[2]])
      suppressMessages(fit_here(model, x, y, batch_size = 4, epochs = case[[1]], control = control))
    }
    expect_divergence(fitting(unscaled), "cannot help.*`first` is the first layer.*`x\\[[0-9]+, 2")
    expect_identical(flat_weights(model), before)
    fitting(x)
    expect_false(identical(flat_weights(model), before))
  }
})

test_that("a loss that is not finite while the weights are gets one message, with its step", {
  use_keras()
  batches <- batches_with(NULL)
  for (place in c(13, 17)) {
    batches[[place]][[2]][5] <- 0 # The last row is the last replica's.
  }
  loss <- \(y, pred) op_square(y - pred) - op_log(op_abs(y))
  model <- small_model(loss = loss)
  heard <- hearing(fit_here(model, indexed(batches), epochs = 2, verbose = 0))
  expect_length(heard$said, 1)
  expect_match(heard$said, "The loss was not finite at step 13, in epoch 1")
  expect_identical(heard$value$metrics$loss, c(Inf, Inf))
  expect_same_weights(model, train_on_each(small_model(loss = loss), rep(batches, 2)))
})

test_that("a huge value is named, also if the weights overflow only some steps after it", {
  use_keras()
  x <- replace(numbers(40, 4), cbind(3, 2), 999999)
  set_random_seed(1)
  model <- keras_model_sequential(4) |> layer_dense(1) |> compile("sgd", "mse")
  y <- numbers(40, 1)
  expect_error(
    fit_here(model, x, y, batch_size = 4, shuffle = FALSE, epochs = 5, devices = 1),
    "x[3, 2]",
    fixed = TRUE,
    class = "kerasfleet_error_divergence"
  )
})
