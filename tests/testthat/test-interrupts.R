only_on("tensorflow")

# A fit for a script. It says when its moment has come, and the test then sends a real signal.
interrupted_at <- quote(
  function(moment, isolation) {
    reach <- function(name, seconds = 0) {
      if (name == moment) {
        cat("the moment:", moment, isolation, "\n")
        moment <<- "past"
        until <- Sys.time() + seconds
        while (Sys.time() < until) {
          NULL
        }
      }
    }
    model <- small_model(loss = function(y, pred) {
      reach("tracing", 1)
      op_square(y - pred)
    })
    batches <- cycling()
    drawn <- 0
    training <- function() {
      drawn <<- drawn + 1
      if (drawn == 2) {
        reach("start-up")
      }
      if (drawn == 30) {
        reach("generator", 600)
      }
      if (drawn == 330) {
        reach("training")
      }
      batches()
    }
    validation <- function() {
      reach("validation")
      some_batches(3)[[1]]
    }
    callback <- callback_lambda(on_epoch_end = function(epoch, logs) reach("callback", 600))
    history <- fit_distributed(
      model,
      training,
      steps_per_epoch = if (moment == "training") 1e9 else 20,
      epochs = 1e6,
      validation_data = validation,
      validation_steps = if (moment == "validation") 1e9 else 1,
      callbacks = callback,
      verbose = 0,
      devices = if (isolation == "process") 2 else 1,
      control = fleet_control(isolation = isolation, on_interrupt = "return")
    )
    cat("returned\n")
    report <- fit_report(history)
    reference <- train_on_each(small_model(), rep_len(some_batches(), report$steps))
    result <- list(
      report = report,
      children = length(children_of()),
      iterations = steps_taken(model),
      error = max(abs(flat_weights(model) - flat_weights(reference)))
    )
    fit_here(model, batches, steps_per_epoch = 2, devices = 1, verbose = 0)
    c(result, later = steps_taken(model))
  }
)

cases <- data.frame(
  moment = c("tracing", "start-up", "training", "generator", "validation", "callback", "training"),
  to = c("R", "group", "group", "R", "group", "R", "R"),
  isolation = c(rep("process", 6), "session"),
  epochs = c(0, 0, 0, 1, 0, 1, 0)
)
cases <- sampled(split(cases, seq_len(nrow(cases))), c(1, 3, 4))

test_guarantee(
  "work is kept",
  "Ctrl-C to R or its group keeps whole steps, at any moment of a fit",
  {
    script <- start_script({
      results <- lapply(!!cases, \(case) (!!interrupted_at)(case$moment, case$isolation))
      saveRDS(results, "results.rds")
    })
    for (case in cases) {
      script$await(paste("the moment:", case$moment, case$isolation))
      if (case$to == "R") script$process$interrupt() else signal_group(script$pid, "INT")
    }
    expect_script_succeeds(script)
    Map(cases, script$read("results.rds"), f = function(case, result) {
      info <- toString(case)
      expect_equal(result$report$status, "interrupted", info = info)
      expect_equal(length(result$report$history$metrics$loss), case$epochs, info = info)
      expect_equal(result$report$steps > 0, !case$moment %in% c("tracing", "start-up"), info = info)
      expect_gte(result$report$batches_drawn, result$report$steps, label = info)
      expect_equal(result$iterations, result$report$steps, info = info)
      expect_lt(result$error, 1e-4, label = info)
      expect_equal(result$children, 0, info = info)
      expect_equal(result$later, result$iterations + 2, info = info)
    })
  }
)

# Once its second epoch has begun, the trainer is frozen, as if in an endless step.
frozen_fit <- function(frame = parent.frame()) {
  script <- start_script(frame = frame, {
    model <- small_model()
    batches <- cycling()
    drawn <- 0
    freezing <- function() {
      drawn <<- drawn + 1
      if (drawn == 5) {
        ps::ps_suspend(trainer_of())
      }
      if (drawn == 7) {
        cat("frozen\n")
      }
      batches()
    }
    withCallingHandlers(
      fit_distributed(model, freezing, steps_per_epoch = 4, epochs = 9, devices = 2),
      interrupt = function(condition) saveRDS(list(fit_report(), steps_taken(model)), "result.rds")
    )
    cat("the next line\n")
  })
  script$await("frozen")
  script
}

test_in_full("a Ctrl-C that the user's code swallows, or turns into an error, is still a Ctrl-C", {
  script <- start_script({
    # As reticulate does, if the interrupt lands while it looks up an object's classes.
    garbling <- function() {
      tryCatch(
        {
          tools::pskill(Sys.getpid(), tools::SIGINT)
          wait_until(\() FALSE, 30)
        },
        interrupt = identity
      )
    }
    failing <- function() {
      garbling()
      stop("Could not build the class attribute.")
    }
    in_finalizer <- paste(
      "import os, time",
      "class Slow:",
      "    def __del__(self): os.kill(os.getpid(), 2); time.sleep(30)",
      "Slow()",
      sep = "\n"
    )
    # A Ctrl-C that was not swallowed is not sent again, which would break off the clean-up.
    cleaning_up <- function() {
      on.exit({
        Sys.sleep(3)
        file.create("cleaned")
      })
      tools::pskill(Sys.getpid(), tools::SIGINT)
      Sys.sleep(30)
    }
    # `at` says what the generator does before some of its batches.
    ending <- function(at = list(), ...) {
      batches <- cycling()
      drawn <- 0
      generator <- function() {
        (at[[as.character(drawn <<- drawn + 1)]] %||% list)()
        batches()
      }
      model <- small_model()
      control <- on_thread(on_interrupt = "return")
      ended <- outcome_of(model, generator, steps_per_epoch = 300, ..., control = control)
      stopifnot(steps_taken(model) == ended$report$steps)
      c(ended$report$status, ended$class)
    }
    endings <- list(
      first = ending(list(`1` = failing)),
      in_bundle = ending(list(`299` = failing)),
      callback = ending(callbacks = callback_lambda(on_epoch_end = \(...) failing())),
      swallowed = ending(list(`200` = garbling)),
      swallowed_last = ending(callbacks = callback_lambda(on_train_end = \(...) garbling())),
      then_stuck = ending(list(`200` = \() list(garbling(), Sys.sleep(600)))),
      in_finalizer = ending(list(`200` = \() reticulate::py_run_string(in_finalizer))),
      cleaning_up = ending(list(`200` = cleaning_up)),
      later = ending(list(`200` = \() stop("An error of its own.")))
    )
    saveRDS(endings, "result.rds")
  })
  expect_script_succeeds(script)
  expect_true(file.exists(file.path(script$folder, "cleaned")))
  expect_identical(
    script$read("result.rds"),
    list(
      first = "interrupted",
      in_bundle = "interrupted",
      callback = "interrupted",
      swallowed = "interrupted",
      swallowed_last = "interrupted",
      then_stuck = "interrupted",
      in_finalizer = "interrupted",
      cleaning_up = "interrupted",
      later = c("failed", "kerasfleet_error_generator")
    )
  )
})

test_that("a second Ctrl-C stops at once with the last snapshot, and stops a script", {
  script <- frozen_fit()
  trainer <- trainer_of(script$pid)
  script$process$interrupt()
  Sys.sleep(1)
  expect_true(script$process$is_alive())
  script$process$interrupt()

  expect_gt(script$finish(15), 0)
  expect_no_match(script$output(), "the next line")
  result <- script$read("result.rds")
  expect_equal(c(result[[1]]$steps, result[[2]]), c(4, 4))
  expect_true(has_ended(trainer))
})

test_guarantee("nothing is left", "the trainer dies with an R that is killed, even in mid-step", {
  shared <- dir("/dev/shm")
  script <- frozen_fit()
  trainer <- trainer_of(script$pid)
  expect_equal(nrow(subset(ps::ps_connections(trainer), family != "AF_UNIX")), 0)
  script$process$signal(ps::signals()$SIGKILL)

  expect_no_error(wait_until(function() has_ended(trainer), 5))
  # Another suite may have a file there for a moment.
  expect_no_error(wait_until(function() all(dir("/dev/shm") %in% shared), 5))
})
