sample_on("jax")

unbuilt <- function() {
  keras_model_sequential() |> layer_normalization() |> layer_dense(5, "tanh") |> layer_dense(1)
}

test_that("it gives a model that is neither compiled nor built the fit's weights and names", {
  use_keras()
  folder <- withr::local_tempdir()
  x <- mtcars[c("wt", "hp")]
  model <- unbuilt()
  adapt(model$layers[[1]], as.matrix(x))
  fit_here(compile(model, "adam", "mse"), x, mtcars$mpg, epochs = 2, checkpoint = folder)
  before <- list(traces_of_fits(), tools::md5sum(dir(folder, full.names = TRUE)))

  loaded <- expect_invisible(load_checkpoint(unbuilt(), folder))
  expect_identical(list(traces_of_fits(), tools::md5sum(dir(folder, full.names = TRUE))), before)
  expect_identical(get_weights(loaded), get_weights(model))
  expect_message(ours <- predict_distributed(loaded, rev(x), control = on_thread()), "order")
  expect_equal(ours, predict(model, as.matrix(x), verbose = 0), tolerance = 1e-6)
})

for (format in 1:3) {
  test_that(sprintf("it reads format %d, which TensorFlow wrote, on this backend", format), {
    use_keras()
    folder <- test_path("fixtures", paste0("format-", format))
    stored <- reticulate::import("numpy")$load(dir(folder, full.names = TRUE))
    withr::defer(stored$close())
    model <- load_checkpoint(fragile_model(), folder)
    expect_equal(get_weights(model)[[1]], stored$get("variables/model/0/0"))
  })
}

test_that("bad input is named, and leaves the weights as they are", {
  use_keras()
  folder <- withr::local_tempdir()
  model <- small_model(\(x) layer_dense(x, 2))
  before <- get_weights(model)
  refuses <- \(path, text) {
    expect_error(load_checkpoint(model, path), text, class = "kerasfleet_error_checkpoint")
  }
  refuses(folder, "no checkpoint")
  refuses(file.path(folder, "absent"), "No such file")
  refuses(test_path("fixtures", "format-2"), "another model.*weight 3")
  writeLines("garbage", file.path(folder, "checkpoint-000001.zip"))
  expect_warning(refuses(folder, "damaged"), class = "kerasfleet_warning_checkpoint")
  expect_error(load_checkpoint(model), "checkpoint", class = "kerasfleet_error_argument")
  expect_error(load_checkpoint(mtcars, folder), "Keras model", class = "kerasfleet_error_argument")
  expect_identical(get_weights(model), before)
  expect_equal(dir(folder), "checkpoint-000001.zip")
})

test_in_full("it works while a fit is writing to the folder, and never sees half of a step", {
  use_keras()
  script <- start_script({
    model <- counting_model(8)
    fit_distributed(model, diag(8), rep(-1e6, 8), epochs = 1e6, checkpoint = "saved", verbose = 0)
  })
  folder <- file.path(script$folder, "saved")
  wait_until(\() length(dir(folder, "zip$")) > 0, log = script$output())
  model <- counting_model(8)
  epochs <- replicate(100, {
    expect_no_warning(load_checkpoint(model, folder))
    -unique(as.vector(get_weights(get_layer(model, "counts"))[[1]]))
  })
  expect_length(unlist(epochs), 100)
  expect_false(is.unsorted(epochs))
  expect_gt(epochs[[100]], epochs[[1]])
  expect_true(script$process$is_alive())
})
