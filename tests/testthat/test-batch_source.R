only_on("jax")

trained_from <- function(source, ..., model = small_model()) {
  fit_here(model, source, ..., seed = 1)
  result_of(model)
}

test_that("bad arguments are refused", {
  expect_error(batch_source(\(i) i, 3), "two arguments", class = "kerasfleet_error_argument")
  expect_error(batch_source(\(i, epoch) i), "`n` must be", class = "kerasfleet_error_argument")
  expect_error(batch_source(\(...) 1, 3, 257), "at most 256", class = "kerasfleet_error_argument")
  expect_output(print(batch_source(\(i, epoch) i, 3, 1)), "3 batches, 1 loader")
})

test_that("the weights are the same for any number of loaders, and nothing is left", {
  use_keras()
  withr::local_seed(1, .rng_kind = "L'Ecuyer-CMRG")
  run <- function(workers) {
    scale <- 1
    # Odd batches are large enough for a slot, and slow, so that even ones overtake them.
    source <- batch_source(n = 7, workers = workers, function(i, epoch) {
      rows <- if (i %% 2) 9000 else 3
      Sys.sleep(0.05 * (i %% 2))
      list(y = runif(rows) > 0.3, x = matrix(rnorm(4 * rows, sd = scale), rows))
    })
    model <- small_model()
    stream <- .Random.seed
    result <- trained_from(
      source,
      epochs = 3,
      steps_per_epoch = 4,
      validation_data = source,
      validation_steps = 2,
      model = model,
      callbacks = callback_lambda(on_epoch_end = function(epoch, logs) scale <<- scale + 1)
    )
    expect_identical(.Random.seed, stream)
    result
  }
  quietly <- function(code) suppressMessages(suppressWarnings(code, "kerasfleet_warning_exhausted"))
  expected <- quietly(run(0))
  before <- traces_of_fits()
  expect_identical(quietly(run(1)), expected)
  expect_identical(quietly(run(3)), expected)
  expect_equal(traces_of_fits(), before)
})

test_in_full("a loader has the script's variables and packages, and the user's daemons stay", {
  script <- start_script(packages = c("tools", "keras3", "kerasfleet"), {
    mirai::daemons(1)
    daemon <- mirai::mirai(Sys.getpid())[]
    x <- tibble::as_tibble(as.data.frame(numbers(40, 4)))
    target <- structure(list(value = 2), class = "target")
    as.double.target <- function(x, ...) x$value
    model <- small_model() # Python objects that `fn` does not refer to are no obstacle.
    rows_of <- function(i) if (i > 1) rows_of(i - 1) + 8 else 1:8
    maker <- function(..., unused) {
      function(i, epoch) {
        x <- x[rows_of(i), ]
        stopifnot(tibble::is_tibble(x), file_ext("a.b") == "b", !missing(i) || unused)
        if (i == 2) {
          warning("odd file")
        }
        list(x, rep(as.double(target) + sum(...), 8))
      }
    }
    weights <- lapply(c(0, 2), function(workers) {
      model <- small_model()
      source <- batch_source(maker(1, 2), 5, workers)
      testthat::expect_warning(fit_here(model, source, devices = 1), "odd file")
      flat_weights(model)
    })
    stopifnot(identical(weights[[1]], weights[[2]]), mirai::mirai(Sys.getpid())[] == daemon)
    mirai::daemons(0)
  })
  expect_script_succeeds(script)
})

test_in_full("a variable is sent to a loader once, and a large batch stays out of the session", {
  use_keras()
  large <- numbers(3000, 4)
  sent <- NULL
  send <- ask_child
  local_mocked_bindings(ask_child = function(loader, message) {
    sent <<- c(sent, length(message))
    send(loader, message)
  })
  source <- batch_source(\(i, epoch) list(large, large[, 1]), 3, workers = 2)
  trained_from(source, epochs = 3)
  expect_equal(sum(sent > object.size(large)), 2)

  supplier <- new_supplier(source, fleet_control(), NULL)
  withr::defer(supplier$close())
  supplier$open()
  batch <- supplier$draw(list(
    name = "training",
    seed = 1,
    epoch = 1,
    index = 1,
    stride = 1,
    last = 1
  ))
  expect_lt(object.size(batch[[1]]), 2000)
})

test_that("a Python object or a connection is refused by name", {
  use_keras()
  helper <- small_model()
  files <- list(log = withr::local_connection(file(withr::local_tempfile(), "w")))
  indirectly <- function() writeLines("", files$log)
  refused <- function(fn, message) {
    expect_error(
      fit_here(helper, batch_source(fn, 2, 1)),
      message,
      class = "kerasfleet_error_argument"
    )
  }
  refused(\(i, epoch) predict(helper, i), "`helper` holds a Python object")
  refused(\(i, epoch) indirectly(), "`files` holds a connection")
})

test_that("a loader's error has its batch's number, and the earlier batches are kept", {
  use_keras()
  source <- noisy_source(workers = 2, before = function(i, epoch) {
    if (i == 4) rlang::abort("no file", class = "my_error")
  })
  error <- expect_error(trained_from(source), "batch 4", class = "kerasfleet_error_generator")
  expect_s3_class(error$parent, "my_error")
  expect_equal(fit_report()$steps, 3)
  expect_length(children_of(), 0)
})

test_that("a loader that dies is replaced, but not for ever", {
  use_keras()
  mark <- withr::local_tempfile()
  dying <- function(always) {
    noisy_source(workers = 2, before = function(i, epoch) {
      if (i == 3 && (always || !file.exists(mark))) {
        file.create(mark)
        tools::pskill(Sys.getpid(), tools::SIGKILL)
      }
    })
  }
  expect_message(result <- trained_from(dying(FALSE)), "killed by signal 9")
  expect_identical(result, trained_from(noisy_source()))
  expect_error(
    suppressMessages(trained_from(dying(TRUE))),
    "batch 3.*3 loaders died",
    class = "kerasfleet_error_generator"
  )
  expect_length(children_of(), 0)
})

for (signal in c("SIGKILL", "SIGINT")) {
  test_that(paste("no busy loader outlives a session that gets", signal), {
    script <- start_script({
      source <- noisy_source(workers = 2, before = function(i, epoch) {
        file.create(paste0("busy", i))
        repeat {
          sqrt(2)
        }
      })
      fit_here(small_model(), source, devices = 1)
    })
    wait_until(function() all(file.exists(file.path(script$folder, c("busy1", "busy2")))))
    loaders <- children_of(script$pid)
    expect_length(loaders, 2)
    script$process$signal(ps::signals()[[signal]])
    expect_no_error(wait_until(function() all(vapply(loaders, has_ended, TRUE)), 5))
  })
}

test_in_full("a fit that waits for its input says so once, and the report shows it", {
  use_keras()
  slow <- noisy_source(before = function(i, epoch) Sys.sleep(0.3))
  said <- capture_messages(trained_from(slow, epochs = 3))
  expect_length(said, 1)
  expect_match(said, "more `workers`")
  timing <- fit_report()$timing
  expect_named(timing, c("startup", "input", "computing", "snapshots", "callbacks"))
  expect_gt(timing[["input"]], timing[["computing"]])
  withr::local_pdf(NULL)
  expect_s3_class(plot(fit_report()), "kerasfleet_report")
})

test_in_full("a shuffled source has a new order in each pass, for any loaders, and resumes", {
  use_keras()
  folder <- withr::local_tempdir()
  seen <- NULL
  fn <- function(i, epoch) {
    seen <<- rbind(seen, c(i, epoch))
    list(matrix(stats::rnorm(8), 2) + i, c(i, i))
  }
  run <- function(workers = 0, shuffle = TRUE, ...) {
    seen <<- NULL
    suppressMessages(trained_from(batch_source(fn, 9, workers, shuffle), epochs = 3, ...))
  }
  expected <- run()
  orders <- split(seen[, 1], seen[, 2])
  expect_identical(unique(lapply(orders, sort)), list(1:9))
  expect_length(unique(c(orders, list(1:9))), 4)
  expect_identical(run(workers = 2), expected)

  stopping <- callback_lambda(on_epoch_begin = function(epoch, logs) if (epoch == 2) stop("off"))
  expect_error(run(checkpoint = folder, callbacks = stopping), "off")
  expect_error(run(checkpoint = folder, shuffle = FALSE), "`shuffle`")
  expect_identical(run(checkpoint = folder)$weights, expected$weights)

  model <- keras_model_sequential(1) |> layer_identity()
  source <- batch_source(\(i, epoch) matrix(i), 9, shuffle = TRUE)
  expect_equal(c(predict_distributed(model, source, control = on_thread())), 1:9)
})
