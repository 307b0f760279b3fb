only_on("tensorflow")

test_on_tensorflow("the older keras package trains from generators, in a strategy's scope", {
  script <- start_script(packages = c("keras", "kerasfleet"), {
    tf <- tensorflow::tf
    tf$config$set_logical_device_configuration(
      tf$config$list_physical_devices("CPU")[[1]],
      rep(list(tf$config$LogicalDeviceConfiguration()), 2)
    )
    strategy <- tf$distribute$MirroredStrategy(list("CPU:0", "CPU:1"))
    batches <- lapply(1:10, function(i) list(numbers(16, 100, from = i), numbers(16, 3, from = i)))
    build <- function(loss) {
      model <- keras_model_sequential(input_shape = 100) |>
        layer_dense(32, activation = "relu") |>
        layer_dense(3)
      compile(model, loss = loss, optimizer = "adam", metrics = "mae")
      model
    }
    for (loss in list("mse", function(y, pred) k_mean(k_square(y - pred)))) {
      with(strategy$scope(), model <- build(loss))
      reference <- build(loss)
      set_weights(reference, get_weights(model))
      history <- fit_distributed(
        model,
        cycling(batches),
        steps_per_epoch = 10,
        epochs = 4,
        validation_data = cycling(batches),
        validation_steps = 3,
        callbacks = list(callback_early_stopping(patience = 9))
      )
      for (batch in rep(batches, 4)) {
        train_on_batch(reference, batch[[1]], batch[[2]])
      }
      validated <- joined(batches[c(10, 1, 2)])
      expected <- test_on_batch(reference, validated[[1]], validated[[2]])
      stopifnot(
        length(fit_report()$devices) == 2,
        max(abs(unlist(get_weights(model)) - unlist(get_weights(reference)))) < 1e-5,
        abs(history$metrics$val_loss[[4]] - expected[[1]]) < 1e-5,
        inherits(plot(history), "ggplot"),
        !isNamespaceLoaded("keras3")
      )
    }
  })
  expect_script_succeeds(script)
})

test_on_tensorflow("the older keras package gives losses, metrics and statistics the whole batch", {
  script <- start_script(packages = c("keras", "kerasfleet"), {
    x <- numbers(20, 4, 4, 2)
    y <- numbers(20, 2, from = 3)
    build <- function(loss) {
      model <- keras_model_sequential(input_shape = c(4, 4, 2)) |>
        layer_conv_2d(3, 2, activation = "tanh") |>
        layer_batch_normalization() |>
        layer_flatten() |>
        layer_dense(4, activation = "tanh", activity_regularizer = "l2") |>
        layer_batch_normalization() |>
        layer_dense(2)
      worst <- custom_metric("worst", function(y, pred) k_max(y - pred))
      compile(model, loss = loss, optimizer = "sgd", metrics = list("mae", worst))
      model
    }
    summed <- function(y, pred) k_sum(k_square(y - pred)) / 10
    root <- function(y, pred) k_sqrt(k_mean(k_square(y - pred)))
    reticulate::import("setuptools") # It provides distutils, which that package's fit() needs.
    options(warn = 2)
    for (loss in list(summed, root)) {
      model <- build(loss)
      reference <- build(loss)
      set_weights(reference, get_weights(model))
      ours <- fit_distributed(
        model,
        x,
        y,
        batch_size = 7,
        epochs = 2,
        shuffle = FALSE,
        devices = 2
      )
      stopifnot(length(fit_report()$devices) == 2)
      theirs <- fit(reference, x, y, batch_size = 7, epochs = 2, shuffle = FALSE, verbose = 0)
      stopifnot(
        max(abs(unlist(get_weights(model)) - unlist(get_weights(reference)))) < 1e-5,
        all.equal(ours$metrics, theirs$metrics, tolerance = 1e-5)
      )
    }
  })
  expect_script_succeeds(script)
})
