sample_on("tensorflow")

for (packages in sampled(list(c("kerasfleet", "keras3"), c("keras3", "kerasfleet")), 1)) {
  test_that(paste("loading starts no Python, and a fit is quiet:", toString(packages)), {
    local_default_cache()
    script <- start_script(packages = packages, env = c(TF_CPP_MIN_LOG_LEVEL = ""), {
      stopifnot(!reticulate::py_available(), fleet_size() == 1, !reticulate::py_available())
      model <- small_model()
      cat("the fit\n")
      fit_distributed(model, cycling(), steps_per_epoch = 2, devices = 2)
    })
    expect_script_succeeds(script)
    expect_match(script$output(), "the fit\nEpoch 1/1[^\n]*$")
  })
}

test_that("a model of another backend is refused", {
  classes <- c("keras.src.models.model.Model", "keras.src.backend.torch.trainer.TorchTrainer")
  expect_error(check_backend(classes), "torch backend", class = "kerasfleet_error_model")
})

test_that("a Python before 3.10 is refused before the core is imported", {
  config <- list(python = "/old/python", version = numeric_version("3.9"))
  local_mocked_bindings(
    import = function(...) list(),
    py_config = function() config,
    .package = "reticulate"
  )
  expect_error(
    import_core("kerasfleet.bridge.api"),
    "3.10 or later",
    class = "kerasfleet_error_python"
  )
  config$version <- numeric_version("3.10")
  expect_no_error(check_python())
})
