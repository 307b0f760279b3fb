sample_on("tensorflow")

# Other systems than Linux, as far as Linux can stand in for them.

test_that("without what Windows lacks, a fit has one device and no loaders, and says so", {
  script <- start_script({
    model <- small_model()
    reference <- small_model()
    train_on_each(small_model(), some_batches(2)) # The backend has then imported all that it needs.
    reticulate::import_from_path("like_windows", !!normalizePath(test_path("fixtures")))$withhold()
    testthat::local_mocked_bindings(is_windows = \() TRUE, .package = "kerasfleet")
    batches <- some_batches(c(7, 7, 7))
    source <- batch_source(\(i, epoch) batches[[i]], 3, workers = 2)
    said <- list()
    with_fleet(
      for (epochs in 1:2) {
        outcome <- outcome_of(
          model,
          source,
          epochs = epochs,
          devices = 2,
          checkpoint = "saved",
          verbose = 0
        )
        said[[epochs]] <- outcome$said
      }
    )
    train_on_each(reference, rep(batches, 2))
    expect_same_weights(model, reference)
    stopifnot(length(children_of()) == 0, fit_report()$devices == "CPU:0")
    stopping <- function() {
      tools::pskill(Sys.getpid(), tools::SIGINT)
      Sys.sleep(30)
    }
    fit_distributed(
      model,
      stopping,
      steps_per_epoch = 1,
      control = fleet_control(on_interrupt = "return")
    )
    stopifnot(fit_report()$status == "interrupted")
    saveRDS(said, "said")
  })
  expect_script_succeeds(script)
  said <- script$read("said")
  expect_match(
    said[[1]],
    "^On Windows, the session makes[^\n]*\nThe trainer runs on a thread.*one CPU"
  )
  expect_no_match(said[[2]], "On Windows")
})

test_in_full("without what Windows lacks, the demo runs", {
  script <- start_script({
    train_on_each(small_model(), some_batches(2))
    reticulate::import_from_path("like_windows", !!normalizePath(test_path("fixtures")))$withhold()
    source(system.file("examples", "sunspots.R", package = "kerasfleet"))
  })
  expect_script_succeeds(script)
  expect_match(script$output(), "It has one CPU device there.*Mean absolute error")
})

test_that("on a Mac, a loader's slot is read without a mapping, which would flush it to disk", {
  use_keras()
  core()
  mock <- reticulate::import("unittest.mock")$patch
  train <- function(workers) {
    model <- small_model(optimizer = "sgd")
    large <- \(i, epoch) list(numbers(3000, 4, from = i), numbers(3000, 1))
    fit_here(model, batch_source(large, 3, workers), devices = 1, verbose = 0)
    flat_weights(model)
  }
  expected <- train(0)
  with(mock("kerasfleet.batches.leaves.sys", platform = "darwin"), {
    with(mock("kerasfleet.batches.leaves.mmap", NULL), expect_identical(train(1), expected))
  })
})

test_that("another process asks for the Python packages that the session has asked for", {
  script <- start_script(packages = "kerasfleet", env = c(RETICULATE_PYTHON = ""), {
    loadNamespace("keras3")
    reticulate::py_require(
      c("tensorflow==2.18.0", "jax==0.5.0"),
      "3.11",
      exclude_newer = "2025-06-01"
    )
    theirs <- callr::r(args = list(kerasfleet:::python_wishes()), timeout = 60, function(wishes) {
      kerasfleet:::follow_python_wishes(wishes)
      loadNamespace("keras3")
      reticulate::py_require()
    })
    saveRDS(list(reticulate::py_require(), theirs), "wishes")
  })
  expect_script_succeeds(script)
  wishes <- lapply(script$read("wishes"), `[`, c("packages", "python_version", "exclude_newer"))
  expect_contains(wishes[[2]]$packages, "tensorflow==2.18.0")
  expect_identical(wishes[[2]], wishes[[1]])
})

test_that("fleet_map() counts the GPUs in another process, so that the session opens none", {
  folder <- withr::local_tempdir()
  file.symlink(Sys.which("true"), file.path(folder, "nvidia-smi"))
  path <- paste(folder, Sys.getenv("PATH"), sep = .Platform$path.sep)
  script <- start_script(packages = "kerasfleet", env = c(PATH = path), {
    gpus <- kerasfleet:::visible_gpus()
    stopifnot(length(gpus) == 0, !reticulate::py_available(), length(children_of()) == 0)
  })
  expect_script_succeeds(script)
})

test_that("fleet_map() gets the number of GPUs that the doctor's probe has counted", {
  folder <- withr::local_tempdir()
  file.symlink(Sys.which("true"), file.path(folder, "nvidia-smi"))
  withr::local_path(folder)
  withr::local_envvar(CUDA_VISIBLE_DEVICES = NA)
  local_mocked_bindings(
    gpu_count = \() 2,
    run_probes = function(probes, devices, timeout, note) {
      note("Devices", probes$Devices$run(devices), probes$Devices)
    }
  )
  expect_identical(visible_gpus(), c("0", "1"))
})
