only_on("jax")

# The first item is quick. The second is a fit that is slow unless a variable, which no string
# names, tells it to hurry.
map_with_long_fit <- quote({
  work <- function(i) {
    cat(i, "\n", file = "started", append = TRUE)
    if (i == 1) {
      return("quick")
    }
    source <- batch_source(n = 400, function(i, epoch) {
      if (i > 20 && !nzchar(Sys.getenv(toupper("hurry")))) {
        file.create("ready")
        Sys.sleep(0.5)
      }
      list(numbers(2, 4, from = i), numbers(2, 1))
    })
    model <- small_model()
    fit_distributed(model, source, checkpoint = "fit", seed = 1, verbose = 0)
    steps_taken(model)
  }
  results <- tryCatch(
    fleet_map(1:2, work, checkpoint = "kept", seed = 1),
    interrupt = function(condition) quit(status = 100 + identical(condition$results[[1]], "quick"))
  )
  saveRDS(results, "results")
})

endings <- list(list("SIGUSR1", 138L), list("SIGTERM", 143L), list("SIGINT", 101L))
for (ending in sampled(endings, 1)) {
  test_that(paste(ending[[1]], "keeps the finished items and the running fit's steps"), {
    script <- start_script(!!map_with_long_fit)
    await_file(script, "ready")
    processes <- children_of(script$pid)
    script$process$signal(ps::signals()[[ending[[1]]]])
    expect_identical(script$finish(), ending[[2]])
    expect_true(all(vapply(processes, has_ended, TRUE)))
    expect_false(file.exists(file.path(script$folder, ".RData")))

    withr::local_envvar(HURRY = "true")
    again <- start_script(!!map_with_long_fit, folder = script$folder, log = "again")
    expect_script_succeeds(again)
    expect_match(again$output(), "is resumed at epoch 1")
    expect_identical(again$read("results"), list("quick", 400L))
    expect_identical(scan(file.path(script$folder, "started"), quiet = TRUE), c(1, 2, 2))
  })
}

test_in_full("a signal ends a map at any moment, and Ctrl-C never loses a result", {
  script <- start_script({
    run <- function() {
      suppressMessages(fleet_map(1:6, checkpoint = "kept", seed = 1, function(i) {
        Reduce(\(model, k) layer_dense(model, 2), 1:10, keras_model_sequential(2))
      }))
    }
    signal_after <- function(name, delay) {
      command <- sprintf("sleep %.2f; kill -%s %d", delay, name, Sys.getpid())
      processx::process$new("sh", c("-c", command))
    }
    run()
    seconds <- system.time(run())[["elapsed"]]
    for (delay in c(0.05, 0.2, 0.4) * seconds) {
      sender <- signal_after("INT", delay)
      results <- tryCatch(
        {
          kept <- run()
          Sys.sleep(10) # On a busy machine, the signal may come late.
        },
        interrupt = function(condition) condition$results %||% kept
      )
      stopifnot(length(results) == 6, vapply(results, count_params, 0) == 60)
    }
    withCallingHandlers(
      fleet_map(1, \(i) message("last")),
      message = function(condition) tools::pskill(Sys.getpid(), tools::SIGUSR1)
    )
  })
  expect_identical(script$finish(), 138L, info = script$output())
  expect_match(script$output(), "Ended by signal 10 after 1 of 1 items")
})
