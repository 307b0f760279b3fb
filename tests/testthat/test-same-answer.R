# KERASFLEET_FITS=1:300 runs the fits with those seeds, in place of a few.
for (seed in eval(str2lang(Sys.getenv("KERASFLEET_FITS", "sampled(1:8, 1:3)")))) {
  test_that(sprintf("random fit %d gives what fit() gives on one device", seed), {
    use_keras()
    case <- random_case(seed)
    shared <- list(
      epochs = 2,
      shuffle = FALSE,
      verbose = 0,
      callbacks = if (case$shrinks) list(shrinking_callback()),
      validation_batch_size = 4,
      class_weight = if (case$weights == "class") list("0" = 0.5, "1" = 1, "2" = 2)
    )
    reference <- random_model(case)
    arguments <- c(random_arrays(case), shared, batch_size = case$batch_size)
    validation <- random_arrays(case, 1:7)
    expected <- rlang::exec(fit, reference, !!!arguments, validation_data = unname(validation))

    model <- random_model(case)
    arguments <- c(random_source(case), shared, devices = case$devices)
    arguments$validation_data <- unname(as_held(case, validation, is_validation = TRUE))
    expect_no_warning(history <- suppressMessages(rlang::exec(fit_here, model, !!!arguments)))

    needs_one <- !on_jax() && any(case$layers %in% c(names(mixing_layers), "static_rows"))
    expect_contains(c(case$devices, if (needs_one) 1), length(fit_report()$devices))

    ours <- c(flat_weights(model), unlist(history$metrics))
    theirs <- c(flat_weights(reference), unlist(lapply(unlist(expected$metrics), as.array)))
    expect_named(history$metrics, names(expected$metrics))
    expect_identical(is.nan(ours), is.nan(theirs)) # A constant row has no correlation.
    errors <- abs(ours - theirs) / pmax(1, abs(theirs))
    expect_lte(max(errors[!is.nan(theirs)]), 1e-5, label = deparse1(case))
  })
}

test_on_tensorflow("what a step prints reaches R's console", {
  use_keras()
  loss <- function(y, pred) {
    tf_module()$print("rows:", op_shape(y)[[1]], output_stream = reticulate::import("sys")$stdout)
    op_square(y - pred)
  }
  expect_output(
    fit_here(small_model(loss = loss), replaying(some_batches()), devices = 1),
    "rows: 8"
  )
})

test_that("a callback that recompiles has its effect, through a restart too", {
  use_keras()
  x <- numbers(24, 4)
  y <- numbers(24, 1, from = 9)
  recompile <- function(model) {
    freeze_weights(model, to = 2)
    compile(model, optimizer = optimizer_sgd(0.1), loss = \(y, pred) op_abs(y - pred))
    model$make_train_function(force = TRUE)
  }
  model <- small_model()
  callback <- callback_lambda(on_epoch_begin = function(epoch, logs) {
    if (epoch == 2) {
      recompile(model)
    }
    if (epoch == 3) {
      ps::ps_kill(trainer_of())
    }
  })
  train <- function(fit, model, ...) fit(model, x, y, batch_size = 7, shuffle = FALSE, ...)
  expect_message(
    train(fit_distributed, model, epochs = 3, callbacks = callback, devices = 2),
    "Restarting"
  )

  # In two calls, since fit() on JAX cannot go on after a callback has compiled the model.
  reference <- small_model()
  train(fit, reference, epochs = 1)
  recompile(reference)
  train(fit, reference, epochs = 2)
  expect_same_weights(model, reference)
})
