sample_on("tensorflow")

x <- numbers(21, 4)
y <- numbers(21, 1, from = 7)

# Fits with the callbacks that `make(folder)` returns, through fit() and on two replicas.
both_ways <- function(
  make,
  epochs = 3,
  targets = y,
  control = on_thread(),
  frame = parent.frame()
) {
  run <- function(fitter, ...) {
    folder <- withr::local_tempdir(.local_envir = frame)
    model <- small_model(optimizer = optimizer_sgd(0.05, 0.9), metrics = "mae")
    history <- fitter(
      model,
      x,
      targets,
      batch_size = 5,
      epochs = epochs,
      shuffle = FALSE,
      validation_data = list(x, -y),
      validation_batch_size = 11,
      callbacks = make(folder),
      ...
    )
    list(model = model, metrics = history$metrics, folder = folder)
  }
  runs <- list(ours = run(fit_here, control = control), theirs = run(fit))
  expect_equal(flat_weights(runs$ours$model), flat_weights(runs$theirs$model), tolerance = 1e-5)
  expect_equal(steps_taken(runs$ours$model), steps_taken(runs$theirs$model))
  expect_equal(runs$ours$metrics, runs$theirs$metrics, tolerance = 1e-5)
  runs
}

for (isolation in c("process", "session")) {
  test_that(paste("an R callback gets the same calls, order and logs:", isolation), {
    use_keras()
    calls <- list()
    recorder <- function(folder) {
      hooks <- grep("^on_(epoch|train|test)", names(formals(Callback)), value = TRUE)
      methods <- lapply(rlang::set_names(hooks), function(hook) {
        note <- function(...) {
          calls[[folder]] <<- c(calls[[folder]], list(list(hook, ...)))
          NULL
        }
        # Callback() gives each method another environment, so `note` is put into the code.
        if (grepl("batch|epoch", hook)) {
          rlang::inject(function(i, logs = NULL) do.call(!!note, list(i, logs)))
        } else {
          rlang::inject(function(logs = NULL) do.call(!!note, list(logs)))
        }
      })
      list(Callback("Recorder", public = methods)())
    }
    both_ways(recorder, epochs = 2, control = fleet_control(isolation = isolation))
    expect_length(calls[[1]], 2 + 2 * (2 + 10 + 2 + 4))
    expect_equal(calls[[1]], calls[[2]], tolerance = 1e-5)
  })
}

test_that("the callbacks that act between epochs do what they do under fit()", {
  use_keras()
  runs <- both_ways(epochs = 20, function(folder) {
    list(
      callback_learning_rate_scheduler(\(epoch, lr) lr * 0.9),
      callback_reduce_lr_on_plateau(patience = 1, factor = 0.5),
      callback_early_stopping(patience = 3, restore_best_weights = TRUE),
      callback_csv_logger(file.path(folder, "log.csv")),
      callback_model_checkpoint(file.path(folder, "{epoch}.weights.h5"), save_weights_only = TRUE),
      callback_tensorboard(file.path(folder, "logs"))
    )
  })
  expect_equal(fit_report()$status, "stopped")
  expect_lt(length(runs$ours$metrics$loss), 20)
  logs <- lapply(runs, function(run) read.csv(file.path(run$folder, "log.csv")))
  expect_equal(logs$ours, logs$theirs, tolerance = 1e-5)
  files <- lapply(runs, function(run) sub("tfevents.*", "", dir(run$folder, recursive = TRUE)))
  expect_equal(files$ours, files$theirs)
})

test_that("callbacks may save, predict and change the model on every batch", {
  use_keras()
  predictions <- list()
  runs <- both_ways(epochs = 2, function(folder) {
    meddler <- Callback(
      "Meddler",
      on_train_batch_begin = function(batch, logs) {
        self$model$optimizer$learning_rate <- 0.1 / batch
      },
      on_train_batch_end = function(batch, logs) {
        if (batch == 2) {
          set_weights(self$model, lapply(get_weights(self$model), `*`, 0.5))
        }
        if (steps_taken(self$model) == 8) self$model$stop_training <- TRUE
      },
      on_epoch_end = function(epoch, logs) {
        predictions[[folder]] <<- predict(self$model, x, verbose = 0)
        list(extra = 1)
      }
    )
    path <- file.path(folder, "latest.weights.h5")
    list(meddler(), callback_model_checkpoint(path, save_weights_only = TRUE, save_freq = 3L))
  })
  expect_equal(predictions[[1]], predictions[[2]], tolerance = 1e-5)
  saved <- lapply(runs, \(run) {
    load_model_weights(run$model, file.path(run$folder, "latest.weights.h5"))
  })
  expect_same_weights(saved$ours, saved$theirs)
})

test_that("callback_terminate_on_nan() stops at the very step", {
  use_keras()
  nan_callback <- \(folder) list(callback_terminate_on_nan())
  runs <- reticulate::py_capture_output(
    both_ways(nan_callback, targets = replace(y, 12, Inf), control = on_thread(on_nan = "continue"))
  )
  expect_equal(fit_report()$steps, 3)
  expect_equal(lengths(regmatches(runs, gregexpr("Batch 2: Invalid loss", runs))), 2)

  # This loss is too large for float32, but its gradient is not, and so the weights stay finite.
  reticulate::py_capture_output(both_ways(nan_callback, targets = replace(y, 12, 1e20)))
  expect_equal(fit_report()$steps, 3)
  expect_null(fit_report()$divergence)
})

test_that("an error in a callback keeps the work", {
  use_keras()
  model <- small_model()
  failing <- callback_lambda(on_epoch_end = \(epoch, logs) {
    if (epoch == 2) rlang::abort("oops", class = "my_error")
  })
  error <- expect_error(
    fit_here(model, replaying(some_batches()), epochs = 5, callbacks = failing),
    "on_epoch_end",
    class = "kerasfleet_error_callback"
  )
  expect_s3_class(error$parent, "my_error")
  expect_length(fit_report()$history$metrics$loss, 2)
  expect_same_weights(model, train_on_each(small_model(), rep(some_batches(), 2)))
})

test_that("callback_backup_and_restore() points to checkpoints", {
  use_keras()
  expect_error(
    fit_here(small_model(), x, y, callbacks = callback_backup_and_restore(withr::local_tempdir())),
    "checkpoint = ",
    class = "kerasfleet_error_argument"
  )
})
