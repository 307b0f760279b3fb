sample_on("jax")

strided_model <- function() {
  set_random_seed(1)
  model <- keras_model_sequential(c(8, 8, 1)) |>
    layer_conv_2d(4, 3, strides = 2, activation = "relu") |>
    layer_batch_normalization() |>
    layer_global_average_pooling_2d() |>
    layer_dropout(0.3) |>
    layer_dense(1)
  compile(model, optimizer = "adam", loss = "mse")
  model
}

half_precision_unet <- function() {
  set_random_seed(1)
  config_set_dtype_policy("mixed_float16")
  on.exit(config_set_dtype_policy("float32"))
  input <- keras_input(c(8, 8, 1))
  skip <- input |> layer_conv_2d(2, 3, padding = "same") |> layer_batch_normalization()
  deep <- skip |> layer_max_pooling_2d() |> layer_dropout(0.3) |> layer_conv_2d_transpose(2, 2, 2)
  model <- keras_model(
    input,
    layer_concatenate(list(skip, deep)) |> layer_conv_2d(1, 1, dtype = "float32")
  )
  compile(model, optimizer = "adam", loss = "mse")
  model
}

# Fits for six epochs of 8 + 3 draws. Draw number `at[[signal]]` sends that signal to the
# trainer. The eighth of an epoch is the last before a snapshot, and the next three validate.
fit_under_fire <- function(model, at = NULL, callbacks = NULL) {
  drawn <- 0
  images <- function() {
    drawn <<- drawn + 1
    for (signal in names(which(at == drawn))) {
      ps::ps_send_signal(trainer_of(), ps::signals()[[signal]])
    }
    x <- numbers(5, 8, 8, 1, from = drawn)
    list(x, if (length(model$outputs[[1]]$shape) == 4) abs(x) else x[, 1, 1, 1])
  }
  fit_distributed(
    model,
    images,
    steps_per_epoch = 8,
    epochs = 6,
    validation_data = images,
    validation_steps = 3,
    callbacks = callbacks,
    devices = 2,
    seed = 1,
    control = fleet_control(step_timeout = 3, startup_timeout = 60)
  )
  c(result_of(model), drawn = drawn)
}

for (name in sampled(c("strided_model", "half_precision_unet"), 1)) {
  test_guarantee(
    "never hangs",
    paste("signals in training, validation and snapshots change no bit:", name),
    {
      use_keras()
      build <- get(name)
      unbroken <- fit_under_fire(build())
      at <- withr::with_seed(
        nchar(name),
        rlang::set_names(
          c(11 + sample(9:11, 1), 33 + sample(7, 1), 55 + 8),
          sample(c("SIGSTOP", "SIGKILL", "SIGABRT"))
        )
      )

      before <- traces_of_fits()
      said <- capture_messages(mended <- fit_under_fire(build(), at))
      expect_identical(mended, unbroken)
      expect_length(said, 3)
      expect_match(said, "^The trainer .* at step [0-9]+ .*Restarting it")
      report <- fit_report()
      expect_equal(sort(report$incidents$kind), c("crash", "crash", "stall"))
      expect_equal(c(report$restarts, report$steps, report$batches_drawn), c(3, 48, 48))
      expect_equal(traces_of_fits(), before)
    }
  )
}

test_that("a callback sees each step once, and its changes are replayed", {
  use_keras()
  run <- function(at) {
    seen <- NULL
    model <- strided_model()
    callback <- callback_lambda(on_train_batch_end = function(batch, logs) {
      seen <<- c(seen, logs$loss)
      model$optimizer$learning_rate <- 0.1 / length(seen)
    })
    list(fit_under_fire(model, at, callback), seen)
  }
  expect_message(mended <- run(c(SIGKILL = 15)), class = "kerasfleet_message_incident")
  expect_length(mended[[2]], 48)
  expect_identical(mended, run(NULL))
})

test_in_full("slow code is named, and neither that nor a suspended job is a stall", {
  script <- start_script({
    source <- noisy_source(before = function(i, epoch) {
      if (epoch == 2 && i == 3) {
        Sys.sleep(3)
      }
      if (epoch == 3 && i == 6) {
        ps::ps_suspend(trainer_of())
        cat("suspend me\n")
      }
    })
    fit_distributed(
      small_model(),
      source,
      epochs = 3,
      devices = 2,
      control = fleet_control(step_timeout = 2),
      callbacks = callback_lambda(on_epoch_end = \(epoch, logs) if (epoch == 1) Sys.sleep(3))
    )
    saveRDS(fit_report(), "report.rds")
  })
  script$await("suspend me")
  signal_group(script$pid, "STOP")
  Sys.sleep(4)
  signal_group(script$pid, "CONT")

  expect_script_succeeds(script)
  expect_equal(script$read("report.rds")$restarts, 0)
  expect_match(script$output(), "waiting for the training generator")
  expect_match(script$output(), "waiting for `on_epoch_end` of callback")
})

test_in_full("a stall on a thread is reported, and the script can still end", {
  script <- start_script({
    endless <- function(x) {
      op_while_loop(function(x) op_max(x) > 9e9, function(x) tuple(x + 1), tuple(x))[[1]]
    }
    model <- small_model(loss = function(y, pred) op_square(endless(y) - pred))
    good <- some_batches(4)[[1]]
    batches <- cycling(list(good, good, good, list(good[[1]], good[[2]] + 1e10)))
    control <- on_thread(step_timeout = 1)
    result <- outcome_of(model, batches, steps_per_epoch = 3, epochs = 2, control = control)
    saveRDS(result, "result.rds")
  })
  expect_script_succeeds(script)
  result <- script$read("result.rds")
  expect_equal(result$class, "kerasfleet_error_trainer")
  expect_match(result$said, "no progress.*stall")
  expect_equal(result$report$steps, 3)
})
