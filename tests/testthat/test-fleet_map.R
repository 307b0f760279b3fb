only_on("jax")

test_that("bad arguments are refused before any process starts", {
  refused <- function(code, text) expect_error(code, text, class = "kerasfleet_error_argument")
  refused(fleet_map(globalenv(), identity), "list or a vector")
  refused(fleet_map(1, "identity"), "a function")
  refused(fleet_map(1, identity, devices = 2, devices_each = 3), "more than the 2 devices")
  refused(fleet_map(1, identity, devices = c("CPU:0", "CPU:0")), "different")
  refused(fleet_map(1, identity, devices = 65), "64")
  open_file <- withr::local_connection(textConnection("a"))
  refused(fleet_map(1, identity, .globals = "open_file"), "open_file.*a connection")
  refused(fleet_map(1, readLines, con = open_file), "`...` holds a connection")
  refused(fleet_map(1, identity, .globals = "no_such_thing"), "no_such_thing.*no such variable")
  refused(fleet_map(1, identity, .setup = \(x) x), "a function without arguments")
  refused(fleet_map(list(open_file), readLines), "`.x` holds a connection")
  expect_identical(fleet_map(list(), identity), list())
})

test_that("each process sees its own GPUs alone", {
  cards <- function(...) {
    shares <- share_devices(..., gpus = c("4", "5", "6", "7", "GPU-ab"))
    vapply(shares, \(share) share$env[["CUDA_VISIBLE_DEVICES"]], "")
  }
  expect_identical(cards(NULL, 1), c("4", "5", "6", "7", "GPU-ab"))
  expect_identical(cards(NULL, 2), c("4,5", "6,7"))
  expect_identical(cards(list("GPU:4", "GPU:1"), 1), c("GPU-ab", "5"))
  expect_identical(cards(list("CPU:0"), 1), "")
  expect_error(cards(6, 1), "GPU:5", class = "kerasfleet_error_argument")
})

test_that("results come in order, with models, and do not depend on the devices", {
  script <- start_script({
    x <- numbers(12, 4)
    y <- numbers(12, 1)
    train <- function(rate, epochs, runners) {
      # With two runners, the first item lasts until the other runner has begun the third.
      file.create(paste(runners, rate))
      wait_until(\() runners == 1 || rate != 0.1 || file.exists("2 0.01"))
      loss <- function(y, pred) op_abs(y - pred)
      model <- keras_model_sequential(4) |> layer_dropout(0.3) |> layer_dense(1)
      compile(model, optimizer = optimizer_adam(rate), loss = loss)
      if (rate > 1) {
        stop(errorCondition("too fast", class = "users_error"))
      }
      fit_distributed(model, x, y, batch_size = 4, epochs = epochs, verbose = 0)
      warning("rate ", rate)
      list(
        model = model,
        weights = flat_weights(model),
        draws = c(stats::runif(1), unlist(parallel::mclapply(1:2, \(i) gc()[[1]] > 0))),
        trainer = ps::ps_pid(trainer_of())
      )
    }
    rates <- c(a = 0.1, b = 2, c = 0.01, d = 0.03)
    run <- function(devices) {
      warnings <- list()
      results <- withCallingHandlers(
        fleet_map(rates, train, epochs = 2, runners = devices, devices = devices, seed = 1),
        warning = function(condition) {
          warnings[[length(warnings) + 1]] <<- condition
          invokeRestart("muffleWarning")
        }
      )
      good <- results[-2]
      list(
        names = names(results),
        error = results$b,
        warnings = warnings,
        weights = lapply(good, `[[`, "weights"),
        loaded = lapply(good, \(result) flat_weights(result$model)),
        steps = vapply(good, \(result) steps_taken(result$model), 0),
        draws = lapply(good, `[[`, "draws"),
        trainers = unique(vapply(good, `[[`, 0, "trainer"))
      )
    }
    runs <- lapply(1:2, run)
    runs$left <- c(length(children_of()), length(dir(tempdir(), "^map")))
    runs$forks <- unlist(parallel::mclapply(1:2, \(i) gc()[[1]] > 0))
    saveRDS(runs, "runs.rds")
  })
  expect_script_succeeds(script)
  runs <- script$read("runs.rds")
  one <- runs[[1]]
  expect_identical(one$names, c("a", "b", "c", "d"))
  expect_s3_class(one$error, "users_error")
  expect_identical(vapply(one$warnings[1:3], conditionMessage, ""), paste("rate", c(.1, .01, .03)))
  expect_s3_class(one$warnings[[4]], "kerasfleet_warning_items")
  expect_identical(one$warnings[[4]]$failed, 2L)
  expect_identical(one$loaded, one$weights)
  expect_equal(one$steps, c(a = 6, c = 6, d = 6))
  expect_length(unique(one$draws), 3)
  expect_identical(one$draws$a[2:3], c(1, 1))
  expect_identical(runs[[2]][c("weights", "draws")], one[c("weights", "draws")])
  expect_identical(lengths(list(one$trainers, runs[[2]]$trainers)), 1:2)
  expect_identical(runs$left, c(0L, 0L))
  expect_identical(runs$forks, c(TRUE, TRUE))
  expect_match(script$output(), "Items")
})

test_that("a dead process's item is retried, Ctrl-C keeps the rest, and a checkpoint resumes", {
  code <- quote({
    work <- function(i) {
      cat(i, "\n", file = "started", append = TRUE)
      if (i == 2 && !file.exists("died")) {
        file.create("died")
        tools::pskill(Sys.getpid(), tools::SIGKILL)
      }
      if (i == 4 && !file.exists("waiting")) {
        file.create("waiting")
        Sys.sleep(100)
      }
      c(i, stats::runif(1))
    }
    results <- tryCatch(
      fleet_map(1:5, work, checkpoint = "kept", seed = 1),
      interrupt = function(condition) condition$results
    )
    saveRDS(list(results = results, children = length(children_of())), "results.rds")
  })
  first <- start_script(!!code, packages = "kerasfleet")
  wait_until(\() file.exists(file.path(first$folder, "waiting")) || !first$process$is_alive())
  signal_group(first$pid, "INT")
  expect_script_succeeds(first)
  expect_match(first$output(), "Starting item 2 again, since its process was killed by signal 9")
  before <- first$read("results.rds")
  expect_identical(before$children, 0L)
  expect_identical(vapply(before$results[1:3], `[[`, 0, 1), c(1, 2, 3))
  expect_s3_class(before$results[[4]], "kerasfleet_error_unfinished")

  damaged <- dir(file.path(first$folder, "kept"), "^item-3", full.names = TRUE)
  writeBin(utils::head(readBin(damaged, "raw", 1e5), -9), damaged)
  second <- start_script(!!code, packages = "kerasfleet", folder = first$folder, log = "again")
  expect_script_succeeds(second)
  expect_match(second$output(), "damaged")
  after <- second$read("results.rds")$results
  expect_identical(after[1:3], before$results[1:3])
  expect_identical(vapply(after, `[[`, 0, 1), c(1, 2, 3, 4, 5))
  started <- scan(file.path(first$folder, "started"), quiet = TRUE)
  expect_identical(started, c(1, 2, 2, 3, 4, 3, 4, 5))
})

test_in_full("an item that ends every process fails alone, and a killed session leaves none", {
  script <- start_script(packages = "kerasfleet", {
    results <- suppressWarnings(fleet_map(1:2, \(i) if (i == 1) quit(status = 3) else i))
    saveRDS(results, "results.rds")
    fleet_map(1, function(i) {
      fit_distributed(small_model(), noisy_source(), verbose = 0)
      file.create("waiting")
      Sys.sleep(100)
    })
  })
  is_waiting <- \() file.exists(file.path(script$folder, "waiting")) || !script$process$is_alive()
  wait_until(is_waiting, 180)
  processes <- children_of(script$pid)
  expect_length(processes, 2)
  script$process$signal(tools::SIGKILL)
  wait_until(\() all(vapply(processes, has_ended, TRUE)), 20)
  results <- script$read("results.rds")
  expect_s3_class(results[[1]], "kerasfleet_error_process")
  expect_match(conditionMessage(results[[1]]), "exited with status 3")
  expect_identical(results[[2]], 2L)
})
