test_that("bad arguments are refused by name, without Python", {
  refused <- function(message, ...) {
    error <- expect_error(
      fit_distributed("model", ...),
      message,
      class = "kerasfleet_error_argument"
    )
    expect_s3_class(error, "kerasfleet_error")
    expect_equal(error$call[[1]], quote(fit_distributed))
  }
  refused("`object` must be a Keras model")
  refused("Did you mean `steps_per_epoch`", step_per_epoch = 3)
  refused("must be named", 1, 2, 3)
  refused("`epochs` must be a number", epochs = "ten")
  refused("`steps_per_epoch`", steps_per_epoch = 0)
  refused("`batch_size`", batch_size = NA)
  refused("`initial_epoch`", initial_epoch = -1)
  refused("`validation_split`", validation_split = 1)
  refused("`validation_freq`", validation_freq = c(1, -1))
  refused("`devices`", devices = 1.5)
  refused("`seed`", seed = "a")
  refused("`verbose`", verbose = 3)
  refused("`shuffle`", shuffle = NA)
  refused("`checkpoint`", checkpoint = TRUE)
  refused("`control`", control = list())
  refused("named by class", class_weight = c(1, 2))
  refused("not both", class_weight = list("0" = 1), sample_weight = 1)
})

test_that("too many devices are refused by every function, without Python", {
  too_many <- list(65, 1e10, Inf, paste0("CPU:", 0:64), "CPU:64", c("GPU:0", "/gpu:99999999999"))
  for (run in list(fit_distributed, evaluate_distributed, predict_distributed)) {
    for (devices in too_many) {
      expect_error(
        run("model", devices = devices),
        "at most 64",
        class = "kerasfleet_error_argument"
      )
    }
  }
  expect_identical(as_devices(64), 64L)
  expect_length(as_devices(paste0("CPU:", 0:63)), 64)
})

test_that("fleet_control() checks its settings", {
  expect_error(fleet_control(isolation = "fork"), "one of", class = "kerasfleet_error_argument")
  expect_error(fleet_control(step_timeout = -1), "seconds", class = "kerasfleet_error_argument")
  expect_error(fleet_control(remedies = "pray"), "no_p2p", class = "kerasfleet_error_argument")
  expect_output(print(fleet_control(remedies = "no_nccl")), "remedies +no_nccl")
})

test_that("a fraction of steps is dropped, but leaves one step", {
  expect_identical(lapply(c(45, 20) / 32 * c(2, 1), as_steps), list(2L, 1L))
})

test_that("an error shows the call that the user wrote", {
  calls <- alist(
    fit_distributed("model", validation_freq = c(1, -1)),
    evaluate_distributed("model", step = 1),
    predict_distributed("model", devices = 65),
    fleet_control(isolation = "proces"),
    fleet_control(remedies = "pray"),
    fleet_control(remedies = 1),
    fleet_doctor(timeout = 0),
    fit_report(list()),
    batch_source(identity, 1),
    batch_source(\(i, epoch) NULL, n = 0),
    batch_source(\(i, epoch) NULL, n = 1, workers = 1000),
    generator_dataset(1),
    generator_dataset(\() stop("no file"))
  )
  for (call in calls) {
    error <- expect_error(eval(call), class = "kerasfleet_error")
    expect_equal(error$call, call, ignore_attr = TRUE)
  }
})

test_that("a misspelt choice gets a suggestion", {
  expect_error(
    fleet_control(isolation = "proces"),
    'Did you mean "process"',
    class = "kerasfleet_error_argument"
  )
})

test_that("device names get one spelling, and must be different devices of one kind", {
  spellings <- c(a = "/job:localhost/device:GPU:1", b = "gpu:00", c = "/gpu:3")
  expect_identical(as_devices(spellings), list("GPU:1", "GPU:0", "GPU:3"))
  for (bad in list(c("GPU:0", "gpu:0"), c("GPU:0", "CPU:1"), "XGPU:0", "GPU", "CPU:64")) {
    expect_error(as_devices(bad), class = "kerasfleet_error_argument")
  }
})
