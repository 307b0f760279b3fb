only_on("jax")

trainer_id <- function() ps::ps_pid(trainer_of())

# A fit, an evaluation and a prediction, each in a trainer process.
three_calls <- function(model, ..., devices = 2) {
  fit_distributed(model, noisy_source(...), epochs = 2, seed = 1, devices = devices, verbose = 0)
  result <- result_of(model)
  x <- numbers(5, 4)
  result$logs <- evaluate_distributed(model, x, numbers(5, 1), devices = devices, verbose = 0)
  result$predictions <- predict_distributed(model, x, devices = devices, verbose = 0)
  result
}

test_that("calls share a trainer, with a cold call's results whatever it has run before", {
  use_keras()
  cold <- three_calls(fragile_model())
  before <- traces_of_fits()

  with_fleet({
    other <- small_model(\(x) layer_dense(layer_dropout(x, 0.5), 3), "mae", optimizer = "rmsprop")
    three_calls(other)
    first <- trainer_id()
    expect_identical(three_calls(fragile_model()), cold)
    expect_identical(trainer_id(), first)

    # One that has died or frozen between two calls is replaced, and that is no incident.
    for (signal in c("SIGKILL", "SIGSTOP")) {
      lost <- trainer_of()
      signal_all(list(lost), signal)
      expect_identical(expect_no_message(three_calls(fragile_model())), cold)
      expect_true(has_ended(lost))
    }

    # One that dies within a call is replaced too, and the new one is kept.
    lost <- trainer_of()
    kill <- function(i, epoch) if (i == 3 && epoch == 2) ps::ps_kill(lost)
    expect_message(
      mended <- three_calls(fragile_model(), before = kill),
      class = "kerasfleet_message_incident"
    )
    expect_identical(mended, cold)
    expect_length(children_of(), 1)
  })
  expect_identical(traces_of_fits(), before)
})

test_that("other devices get another trainer, and a failed call leaves nothing in one", {
  use_keras()
  batches <- some_batches()
  reference <- train_on_each(small_model(), batches)
  local_fleet()

  failing <- batch_source(n = 9, \(i, epoch) if (i < 5) batches[[1]] else stop("no more"))
  expect_error(
    fit_distributed(small_model(), failing, devices = 1, verbose = 0),
    class = "kerasfleet_error_generator"
  )
  for (devices in 1:2) {
    first <- trainer_id()
    model <- small_model()
    fit_distributed(model, replaying(batches), devices = devices, verbose = 0)
    expect_same_weights(model, reference)
    expect_identical(trainer_id() == first, devices == 1)
    expect_length(children_of(), 1)
  }
})

test_that("loaders are kept, and forget the last call's variables", {
  use_keras()
  seen <- function(fn) {
    notes <- character()
    withCallingHandlers(
      fit_here(small_model(), batch_source(fn, n = 1, workers = 1), verbose = 0),
      message = function(condition) {
        notes <<- c(notes, trimws(conditionMessage(condition)))
        invokeRestart("muffleMessage")
      }
    )
    notes
  }
  leaving <- function(i, epoch) {
    message(Sys.getpid())
    message(exists("left_behind"))
    assign("left_behind", TRUE, globalenv())
    some_batches()[[1]]
  }
  notes <- with_fleet(list(seen(leaving), seen(leaving)))
  expect_identical(notes[[2]], c(notes[[1]][[1]], "FALSE"))
  expect_length(children_of(), 0)
})

test_guarantee("nothing is left", "nothing is left after an error, a Ctrl-C or a kill", {
  local_default_cache()
  script <- start_script({
    start <- function() {
      fit_distributed(small_model(), noisy_source(workers = 1), devices = 1, verbose = 0)
      cat("kept", length(children_of()), "\n")
    }
    in_function <- function() {
      local_fleet()
      start()
      stop("early")
    }
    try(in_function(), silent = TRUE)
    cat("after the error", length(children_of()), "\n")
    tryCatch(
      with_fleet({
        start()
        cat("waiting for Ctrl-C\n")
        Sys.sleep(100)
      }),
      interrupt = function(condition) cat("after Ctrl-C", length(children_of()), "\n")
    )
    with_fleet({
      start()
      cat("waiting for the kill\n")
      Sys.sleep(100)
    })
  })
  script$await("waiting for Ctrl-C")
  signal_group(script$pid, "INT")
  script$await("waiting for the kill")
  kept <- children_of(script$pid)
  expect_length(kept, 2)
  script$process$signal(tools::SIGKILL)
  wait_until(\() all(vapply(kept, has_ended, TRUE)), 20)
  expect_match(script$output(), "(?s)kept 2.*after the error 0.*after Ctrl-C 0", perl = TRUE)
})

test_that("a session that mostly starts trainers is told once", {
  rlang::local_bindings(cold_starts = NULL, shown_notices = NULL, .env = the)
  began <- elapsed() - 1000
  expect_no_message(replicate(4, note_cold_start(began, 100)))
  expect_message(
    note_cold_start(began, 200),
    "600 s.* 5 calls.*with_fleet",
    class = "kerasfleet_message_cold_starts"
  )
  expect_no_message(note_cold_start(began, 200))
})

test_that("only calls outside a fleet count as cold starts", {
  use_keras()
  rlang::local_bindings(cold_starts = NULL, .env = the)
  one_call <- \() predict_distributed(small_model(), numbers(2, 4), devices = 1, verbose = 0)
  with_fleet(one_call())
  expect_null(the$cold_starts)
  one_call()
  expect_gt(the$cold_starts$seconds, 0)
})
