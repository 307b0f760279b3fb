# What goes on in the R process around a fit. Each test could freeze or kill R, so it is a script.

test_that("garbage that holds R objects freezes no thread of a fit, and is freed", {
  script <- start_script({
    model <- small_model()
    collector <- reticulate::import("gc")
    settings <- function() {
      list(collector$isenabled(), collector$get_threshold(), length(collector$callbacks))
    }
    before <- settings()
    littering <- callback_lambda(on_epoch_end = \(...) leave_garbage(0.6))
    batches <- cycling()
    generator <- function() {
      leave_garbage(0.05) # The trainer's threads are at work meanwhile.
      batches()
    }
    fit_here(model, generator, steps_per_epoch = 4, epochs = 2, callbacks = littering, devices = 1)
    stopifnot(steps_taken(model) == 8, identical(settings(), before))
    collector$collect()
    holders <- "sum(hasattr(x, 'itself') for x in gc.get_objects() if type(x) is holder)"
    reticulate::py_run_string("import gc; from types import SimpleNamespace as holder")
    stopifnot(reticulate::py_eval(holders) == 0)
  })
  expect_script_succeeds(script)
})

test_on_tensorflow("a dataset's reader frees no R objects, though its buffer is full of them", {
  script <- start_script({
    tf <- tf_module()
    dataset <- tfdatasets::range_dataset(0, 1000) |>
      tfdatasets::dataset_map(function(i) {
        column <- tf$numpy_function(\(i) array(i + sin(1:400)), list(i), tf$float64)
        x <- tf$reshape(column, c(100L, 4L))
        list(x, x[, 1])
      }) |>
      tfdatasets::dataset_shuffle(400)
    model <- small_model()
    littering <- callback_lambda(on_epoch_end = \(...) leave_garbage())
    for (time in 1:2) {
      fit_here(model, dataset, steps_per_epoch = 3, epochs = 2, callbacks = littering, devices = 1)
    }
    stopifnot(steps_taken(model) == 12)
  })
  expect_script_succeeds(script)
})

test_in_full("a failed start of a process, the user's or a loader's, does not get R killed", {
  script <- start_script({
    failing <- callback_lambda(on_epoch_end = function(epoch, logs) {
      try(processx::run("no-such-program"), silent = TRUE)
      gc()
    })
    fit_distributed(small_model(), cycling(), steps_per_epoch = 2, epochs = 2, callbacks = failing)
    stopifnot(fit_report()$status == "completed", fit_report()$restarts == 0)

    # Here the child in R's process group is the user's, and the start that fails is ours.
    own <- pipe("cat", "w")
    too_long <- c(LONG = strrep("x", 2^20))
    failed <- try(kerasfleet:::start_r("1", character(), tempdir(), too_long), silent = TRUE)
    stopifnot(inherits(failed, "try-error"))
    rm(failed)
    gc()
    close(own)
  })
  expect_script_succeeds(script)
})

test_on_jax("a fork is refused at once if JAX has started before it, and only then", {
  skip_on_os("mac")
  script <- start_script({
    in_fork <- function(call) {
      job <- parallel::mcparallel(tryCatch(call, kerasfleet_error = identity))
      parallel::mccollect(job, wait = FALSE, timeout = 60)[[1]]
    }
    x <- numbers(8, 4)
    reticulate::py_eval("1")
    history <- in_fork(fit_distributed(small_model(), x, x[, 1], verbose = 0))
    stopifnot(length(history$metrics$loss) == 1)

    model <- small_model()
    errors <- list(
      in_fork(fit_distributed(small_model(), x, x[, 1])),
      in_fork(evaluate_distributed(model, x, x[, 1])),
      in_fork(predict_distributed(model, x))
    )
    for (error in errors) {
      stopifnot(
        inherits(error, "kerasfleet_error_fork"),
        grepl("fleet_map", conditionMessage(error))
      )
    }
  })
  expect_script_succeeds(script)
})

test_in_full("a fit outlives the loss of its temporary folders, and takes any environment", {
  local_default_cache()
  script <- start_script({
    Sys.setlocale("LC_CTYPE", "C.UTF-8")
    dir.create(scratch <- file.path(getwd(), "scratch"))
    Sys.setenv(TMPDIR = scratch, PROJECT = rawToChar(as.raw(c(0x63, 0x61, 0x66, 0xe9))))
    model <- small_model()
    losing <- callback_lambda(on_epoch_end = function(epoch, logs) {
      if (epoch == 1) {
        unlink(c(scratch, tempdir()), recursive = TRUE)
        ps::ps_kill(trainer_of())
      }
    })
    fit_distributed(model, cycling(), steps_per_epoch = 2, epochs = 2, callbacks = losing)
    stopifnot(steps_taken(model) == 4, fit_report()$restarts == 1)
    source <- batch_source(n = 2, workers = 1, function(i, epoch) {
      stopifnot(identical(charToRaw(Sys.getenv("PROJECT")), as.raw(c(0x63, 0x61, 0x66, 0xe9))))
      list(diag(4), 1:4)
    })
    fit_here(model, source, devices = 1)
    stopifnot(steps_taken(model) == 6)
  })
  expect_script_succeeds(script)
})

test_in_full("too few file descriptors are named as the cause, wherever they run out", {
  local_default_cache()
  skip_on_os("mac")
  script <- start_script({
    model <- small_model()
    os <- reticulate::import("os")
    resource <- reticulate::import("resource")
    resource$setrlimit(resource$RLIMIT_NOFILE, tuple(200L, 200L))
    take_all_but <- function(spare) {
      taken <- NULL
      while (!is.null(fd <- tryCatch(os$dup(0L), error = \(error) NULL))) {
        taken <- c(taken, fd)
      }
      lapply(utils::head(taken, spare), os$close)
      taken[seq_along(taken) > spare]
    }
    # R must have loaded all its code beforehand.
    try(fit_distributed(model, \() list(1, 2), verbose = 0), silent = TRUE)
    before <- list(traces_of_fits(), length(ps::ps_open_files()$fd))
    said <- list()
    for (spare in 1:20) {
      taken <- take_all_but(spare)
      outcome <- tryCatch(
        fit_distributed(model, cycling(), steps_per_epoch = 2, verbose = 0, checkpoint = "folder"),
        kerasfleet_error = identity
      )
      lapply(taken, os$close)
      stopifnot(identical(list(traces_of_fits(), length(ps::ps_open_files()$fd)), before))
      if (!inherits(outcome, "error")) {
        break
      }
      said[[spare]] <- conditionMessage(outcome)
    }
    saveRDS(list(said = unlist(said), steps = steps_taken(model)), "result.rds")
  })
  expect_script_succeeds(script)
  result <- script$read("result.rds")
  expect_gt(length(result$said), 3)
  expect_match(result$said, "out of file descriptors")
  expect_equal(result$steps, 2)
})
