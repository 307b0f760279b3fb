only_on("jax")

# Python code that brings the running fit's time limit forward, so that no test depends on speed.
a_million_seconds_pass <- "import signal; signal.getsignal(15).__self__._limit_at -= 1e6"

test_guarantee(
  "never hangs",
  "a time limit returns the work so far, even from a generator that hangs",
  {
    use_keras()
    control <- on_thread(time_limit = 1e6, on_interrupt = "signal")
    for (hangs in c(FALSE, TRUE)) {
      model <- small_model()
      batches <- cycling()
      drawn <- 0
      generator <- function() {
        if ((drawn <<- drawn + 1) == 11) {
          reticulate::py_run_string(a_million_seconds_pass, local = TRUE)
        }
        Sys.sleep(if (drawn > 10 && hangs) 600 else 0.01)
        batches()
      }
      expect_message(
        history <- fit_here(model, generator, steps_per_epoch = 4, epochs = 1e6, control = control),
        class = "kerasfleet_message_time_limit"
      )
      report <- fit_report(history)
      expect_equal(report$status, "stopped")
      expect_gte(report$steps, 8)
      expect_same_weights(
        model,
        train_on_each(small_model(), rep_len(some_batches(), report$steps))
      )
    }
  }
)

test_in_full("a time limit on one worker stops all at the same step", {
  workers <- start_cluster({
    control <- fleet_control(time_limit = if (rank == 2) 25)
    batches <- cycling(some_batches(c(8, 7) + rank))
    result <- outcome_of(small_model(), batches, steps_per_epoch = 1e9, control = control)
  })
  results <- results_of(workers)
  expect_equal(sapply(results, \(result) result$report$status), c("stopped", "stopped"))
  expect_identical(results[[1]]$state, results[[2]]$state)
  expect_match(results[[1]]$said, "Worker 2 of 2 reached its time limit")
})

test_in_full("a fork can be ended, and keeps neither the lock nor a thread", {
  script <- start_script({
    cluster <- NULL
    batches <- cycling()
    forking <- function() {
      cluster <<- cluster %||% parallel::makeForkCluster(1)
      parallel::mclapply(1:2, sqrt, mc.cores = 2)
      job <- parallel::mcparallel(Sys.sleep(600))
      fork <- ps::ps_handle(job$pid)
      tools::pskill(job$pid)
      wait_until(\() has_ended(fork), 20)
      batches()
    }
    model <- small_model()
    threads <- traces_of_fits()$threads
    for (epochs in 1:2) {
      fit_here(
        model,
        forking,
        steps_per_epoch = 2,
        epochs = epochs,
        checkpoint = "folder",
        devices = 1
      )
    }
    stopifnot(steps_taken(model) == 4, identical(traces_of_fits()$threads, threads))
    parallel::stopCluster(cluster)
  })
  expect_script_succeeds(script)
})

test_that("a signal inside a nested call ends the outer fit, with its checkpoint", {
  script <- start_script({
    model <- small_model()
    signalling <- function() {
      tools::pskill(Sys.getpid())
      Sys.sleep(600)
    }
    nested <- callback_lambda(on_train_batch_end = function(batch, logs) {
      if (batch == 3) {
        evaluate_distributed(model, signalling, devices = 1, control = on_thread())
        cat("the next line\n")
      }
    })
    fit_here(
      model,
      cycling(),
      steps_per_epoch = 9,
      callbacks = nested,
      checkpoint = "folder",
      devices = 1
    )
  })
  expect_equal(script$finish(), 143)
  expect_match(script$output(), "after 3 steps")
  expect_no_match(script$output(), "the next line")
  expect_length(dir(file.path(script$folder, "folder"), "zip$"), 1)
})

test_in_full("a signal gets the last snapshot saved even if R never comes back", {
  script <- start_script({
    deaf <- function() {
      tools::pskill(Sys.getpid())
      suspendInterrupts(
        repeat {
          NULL
        }
      )
    }
    fit_here(
      small_model(),
      cycling(),
      steps_per_epoch = 3,
      validation_data = deaf,
      validation_steps = 1,
      checkpoint = "folder",
      devices = 1
    )
  })
  expect_equal(script$finish(), 143)
  expect_length(dir(file.path(script$folder, "folder"), "zip$"), 1)
})

test_in_full("a signal waits for a checkpoint that takes longer than its ten seconds", {
  script <- start_script({
    reticulate::py_run_string(paste(
      "import os, signal, time",
      "sync = os.fsync",
      "def slow_disk(fd):",
      "    os.fsync = sync",
      "    os.kill(os.getpid(), signal.SIGTERM)",
      "    time.sleep(11)",
      "    sync(fd)",
      "os.fsync = slow_disk",
      sep = "\n"
    ))
    fit_here(
      small_model(),
      cycling(),
      steps_per_epoch = 3,
      epochs = 9,
      checkpoint = "folder",
      devices = 1
    )
  })
  expect_equal(script$finish(), 143)
  expect_match(script$output(), "after 3 steps")
  expect_match(dir(file.path(script$folder, "folder")), "zip$")
})
