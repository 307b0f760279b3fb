sample_on("tensorflow")

test_that("outside a cluster there is one worker, and a bad TF_CONFIG is named", {
  expect_equal(c(fleet_rank(), fleet_size()), c(1, 1))
  use_keras()
  withr::local_envvar(TF_CONFIG = '{"cluster": {"worker": ["a:1", "b:1"]}}')
  expect_error(fleet_rank(), "TF_CONFIG does not describe", class = "kerasfleet_error_argument")
})

test_that("a test's ports are free for its workers, and another suite gets others", {
  skip_on_cran()
  ours <- local_ports(2)
  other <- start_script(packages = "kerasfleet", {
    saveRDS(local(local_ports(2)), "ports")
  })
  expect_script_succeeds(other)
  expect_length(unique(c(ours, other$read("ports"))), 4)
  expect_true(all(vapply(ours, is_free_port, TRUE)))
})

test_guarantee("same answer", "two workers match one device, however their data is divided", {
  use_keras()
  shares <- list(some_batches(c(7, 1, 5, 4)), rev(some_batches(c(2, 8))))
  x <- numbers(45, 4)
  y <- numbers(45, 1, from = 7)
  workers <- start_cluster({
    model <- small_model(loss = function(y, pred) op_square(y - pred), metrics = "mae")
    if (rank == 2) {
      set_weights(model, lapply(get_weights(model), `+`, 1))
    }
    result$generator <- outcome_of(
      model,
      replaying((!!shares)[[rank]]),
      epochs = 2,
      validation_data = list(!!x, !!y),
      validation_batch_size = 64,
      devices = 2,
      callbacks = callback_csv_logger(paste0("history", rank))
    )
    result$arrays <- outcome_of(fragile_model(), !!x, !!y, batch_size = 11, epochs = 2, seed = 1)
    result$logs <- evaluate_distributed(model, !!x, !!y, batch_size = 10)
    result$source <- outcome_of(small_model(), noisy_source(5, workers = rank - 1), seed = 1)
    alone <- fleet_control(cluster = FALSE, isolation = "session")
    result$alone <- outcome_of(small_model(), cycling(), steps_per_epoch = rank, control = alone)
  })
  results <- results_of(workers)
  for (name in c("generator", "arrays", "source")) {
    expect_identical(results[[1]][[name]]$state, results[[2]][[name]]$state)
  }
  result <- results[[2]]

  reference <- small_model(metrics = "mae")
  steps <- lapply(1:4, function(i) joined(c(shares[[1]][i], if (i <= 2) shares[[2]][i])))
  history <- fit_here(
    reference,
    replaying(steps),
    epochs = 2,
    validation_data = list(x, y),
    devices = 1
  )
  expect_same_weights(reference, train_on_each(small_model(), rep(steps, 2)))
  expect_equal(result$generator$state, result_of(reference, history), tolerance = 1e-5)
  expect_equal(result$logs, evaluate(reference, x, y), tolerance = 1e-5)

  reference <- fragile_model()
  fit_here(reference, x, y, batch_size = 11, epochs = 2, seed = 1, devices = 1)
  expect_equal(result$arrays$state, result_of(reference), tolerance = 1e-5)
  expect_equal(sapply(results, \(result) result$source$report$batches_drawn), c(3, 2))
  expect_equal(sapply(results, \(result) result$alone$report$steps), 1:2)

  expect_equal(dir(workers[[1]]$folder, "history"), "history1")
  expect_equal(sapply(workers, \(worker) grepl("Epoch 2/2", worker$output())), c(TRUE, FALSE))
})

test_in_full("a proxy is not used, and a run inside a callback stays on its worker", {
  proxy <- paste0("http://127.0.0.1:", local_ports(1))
  results <- results_of(start_cluster({
    Sys.setenv(grpc_proxy = !!proxy, https_proxy = !!proxy, http_proxy = !!proxy)
    Sys.unsetenv(c("no_proxy", "no_grpc_proxy"))
    model <- small_model()
    x <- numbers(8, 4, from = rank)
    y <- numbers(8, 1)
    score <- function(epoch, logs) {
      if (epoch == rank) {
        result$inner <<- evaluate_distributed(model, x, y, control = on_thread())
        result$plain <<- evaluate(model, x, y, verbose = 0)
      }
    }
    result$outer <- outcome_of(
      model,
      cycling(some_batches(rank + 1:3)),
      steps_per_epoch = 3,
      epochs = 2,
      callbacks = callback_lambda(on_epoch_end = score),
      control = fleet_control(startup_timeout = 60, max_restarts = 0)
    )
    result$still_marked <- Sys.getenv("KERASFLEET_INSIDE_RUN") != ""
  }))
  for (result in results) {
    expect_equal(result$outer$report[c("status", "steps")], list(status = "completed", steps = 6))
    expect_equal(result$inner, result$plain, tolerance = 1e-5)
    expect_false(result$still_marked)
  }
  expect_identical(results[[1]]$outer$state, results[[2]]$outer$state)
})

test_in_full("workers that differ are told how", {
  results <- results_of(start_cluster({
    attempt <- function(model, ...) outcome_of(model, noisy_source(), ...)[c("class", "said")]
    result$epochs <- attempt(small_model(), epochs = rank)
    result$rate <- attempt(small_model(optimizer = optimizer_sgd(rank / 1)))
    result$layer <- attempt(small_model(function(x) layer_dense(x, rank)))
  }))
  expect_identical(results[[1]], results[[2]])
  expect_equal(results[[1]]$epochs$class, "kerasfleet_error_argument")
  expect_match(results[[1]]$epochs$said, "`epochs` is 1 on worker 1, but 2 on worker 2")
  expect_match(results[[1]]$rate$said, "`learning_rate` of the optimizer is 1.0 on worker 1")
  expect_equal(results[[1]]$layer$class, "kerasfleet_error_model")
  expect_match(results[[1]]$layer$said, "`units` of layer 3")
})

test_in_full("whatever stops one worker stops all at the same step", {
  workers <- start_cluster({
    stopped_by <- function(act, ..., other = function() NULL) {
      source <- noisy_source(12, function(i, epoch) {
        if (epoch == 2 && i %in% 7:8) {
          if (rank == 2) act() else other()
        }
      })
      control <- fleet_control(on_interrupt = "return")
      outcome_of(fragile_model(), source, epochs = 9, control = control, ...)
    }
    signal <- function(number) {
      tools::pskill(Sys.getpid(), number)
      Sys.sleep(60)
    }
    result$error <- stopped_by(function() stop("no file"), other = function() Sys.sleep(600))
    result$interrupt <- stopped_by(function() signal(tools::SIGINT))
    stopper <- Callback("Stopper", on_train_batch_end = function(batch, logs) {
      if (batch == 3) self$model$stop_training <- TRUE
    })
    result$callback <- stopped_by(function() NULL, callbacks = if (rank == 2) stopper())
    saveRDS(result, paste0("result", rank))
    stopped_by(function() signal(tools::SIGTERM), checkpoint = "saved")
  })
  for (worker in workers) {
    expect_equal(worker$finish(), 143)
    expect_match(worker$output(), "Worker 2 of 2 got SIGTERM.*after 9 steps")
  }
  results <- lapply(paste0("result", 1:2), workers[[1]]$read)
  expected <- list(
    error = list("failed", 9, "Worker 2 of 2 failed.*no file"),
    interrupt = list("interrupted", 9, "Worker 2 of 2 was interrupted"),
    callback = list("stopped", 3, "Worker 2 has a callback")
  )
  for (name in names(expected)) {
    expect_identical(results[[1]][[name]]$state, results[[2]][[name]]$state)
    for (outcome in lapply(results, `[[`, name)) {
      expect_equal(unname(outcome$report[c("status", "steps")]), expected[[name]][1:2])
      expect_match(outcome$said, expected[[name]][[3]])
    }
  }
  expect_equal(results[[1]]$error$class, "kerasfleet_error_generator")

  # One worker takes up the second epoch after the six batches that two had trained.
  use_keras()
  seen <- NULL
  source <- noisy_source(12, function(i, epoch) seen <<- c(seen, i))
  saved <- file.path(workers[[1]]$folder, "saved")
  expect_message(fit_here(fragile_model(), source, epochs = 2, checkpoint = saved), "resumed")
  expect_equal(seen, c(1, 11, 7:12)) # The first two are compared with the checkpoint's.
})

test_in_full("a crash or a stall of one trainer, and a resume, change no bit", {
  results <- results_of(start_cluster({
    run <- function(before, ...) {
      control <- fleet_control(step_timeout = 4, startup_timeout = 60)
      outcome_of(
        fragile_model(),
        noisy_source(8, before),
        epochs = 5,
        seed = 1,
        control = control,
        ...
      )
    }
    result$unbroken <- run(function(i, epoch) NULL)
    result$mended <- run(function(i, epoch) {
      if (epoch == 2 && i == 4) {
        ps::ps_kill(trainer_of())
      }
      if (epoch == 4 && i == 7) ps::ps_suspend(trainer_of())
    })
    run(function(i, epoch) stopifnot(epoch < 3 || i < 5), checkpoint = paste0("saved", rank))
    result$resumed <- run(function(i, epoch) NULL, checkpoint = paste0("saved", rank))
    result$left <- c(length(children_of()), dir.exists("saved2"))
  }))
  for (result in results) {
    expect_identical(result$mended$state, results[[1]]$unbroken$state)
    expect_equal(result$mended$report$incidents$kind, c("crash", "stall"))
    expect_match(result$mended$said, "trainer of worker 2 was killed")
    expect_identical(result$resumed$state, results[[1]]$unbroken$state)
    expect_equal(result$resumed$report$steps, 10)
    expect_equal(result$left, c(0, 0))
  }
})

# TensorFlow gives up on the first worker's heartbeat long before this `step_timeout`.
if (!on_jax()) {
  test_in_full("a frozen first trainer that TensorFlow notices is replaced like any other", {
    results <- results_of(start_cluster({
      result <- lapply(c(unbroken = 0, mended = 2), function(frozen_in) {
        source <- noisy_source(8, function(i, epoch) {
          if (epoch == frozen_in && i == 7) ps::ps_suspend(trainer_of())
        })
        control <- fleet_control(step_timeout = 60)
        outcome_of(fragile_model(), source, epochs = 3, seed = 1, control = control)
      })
    }))
    for (result in results) {
      expect_identical(result$mended$state, results[[1]]$unbroken$state, info = result$mended$said)
      expect_equal(result$mended$report$incidents$kind, "connection")
    }
  })
}

test_in_full("a trainer whose port another program has taken starts again on a new one", {
  fixtures <- normalizePath(test_path("fixtures"))
  results <- results_of(start_cluster({
    run <- \() outcome_of(fragile_model(), noisy_source(8), epochs = 1, seed = 1)
    result$unbroken <- run()
    if (rank == 1) {
      reticulate::import_from_path("port_taker", !!fixtures)$take_next_port()
    }
    result$mended <- run()
  }))
  for (result in results) {
    expect_identical(result$mended$state, results[[1]]$unbroken$state, info = result$mended$said)
    expect_equal(result$mended$report$incidents$kind, "connection")
  }
})

test_that("a worker that is killed or never arrives is named, and the others keep their work", {
  workers <- start_cluster({
    source <- noisy_source(before = function(i, epoch) {
      if (rank == 2 && epoch == 3) tools::pskill(Sys.getpid(), tools::SIGKILL)
    })
    result$lost <- outcome_of(small_model(), source, epochs = 9, checkpoint = "saved")
    result$absent <- outcome_of(small_model(), source, control = fleet_control(startup_timeout = 1))
  })
  result <- results_of(workers, 1)[[1]]
  expect_equal(result$lost$class, "kerasfleet_error_trainer")
  expect_match(result$lost$said, "Worker 2 of 2 was lost")
  expect_equal(result$lost$report$steps, 6)
  expect_length(result$lost$state$metrics$loss, 2)
  expect_match(result$absent$said, "Worker 2 of 2 did not arrive within 1 seconds")
})

test_in_full("across two network namespaces, a cut link ends both workers with their work", {
  skip_on_cran()
  withr::local_path(c("/usr/sbin", "/sbin"), action = "suffix")
  skip_if_not(
    nzchar(Sys.which("ip")) && Sys.info()[["effective_user"]] == "root",
    "needs root and ip"
  )
  ip <- function(...) processx::run("ip", c(...), timeout = 20)
  spaces <- paste0("kerasfleet", Sys.getpid(), c("a", "b"))
  hosts <- c("10.77.0.1", "10.77.0.2")
  for (space in spaces) {
    ip("netns", "add", space)
  }
  withr::defer(
    for (space in spaces) {
      ip("netns", "delete", space)
    }
  )
  ip("-n", spaces[[1]], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", spaces[[2]])
  for (i in 1:2) {
    ip("-n", spaces[[i]], "address", "add", paste0(hosts[[i]], "/24"), "dev", "wire")
    ip("-n", spaces[[i]], "link", "set", "wire", "up")
    ip("-n", spaces[[i]], "link", "set", "lo", "up")
  }
  # Each gets a host name of its own too, since that is where JAX's Gloo listens.
  named <- c("unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"')
  workers <- start_cluster(
    hosts = hosts,
    prefixes = lapply(1:2, \(i) c("ip", "netns", "exec", spaces[[i]], named, hosts[[i]])),
    {
      control <- fleet_control(worker_timeout = 3)
      result <- outcome_of(small_model(), noisy_source(200), epochs = 1e6, control = control)
      result$children <- length(children_of())
    }
  )
  workers[[1]]$await("Epoch 2/")
  ip("-n", spaces[[1]], "link", "set", "wire", "down")

  results <- results_of(workers)
  for (rank in 1:2) {
    expect_match(results[[rank]]$said, sprintf("Worker %d of 2 was lost: nothing came", 3 - rank))
    expect_gte(results[[rank]]$report$steps, 200)
    expect_equal(results[[rank]]$children, 0)
  }
})

test_in_full("three workers match one device on embeddings, batch statistics and a custom step", {
  use_keras()
  build <- quote({
    set_random_seed(1)
    input <- keras_input(2, dtype = "int32")
    output <- layer_embedding(input, 9, 3) |>
      layer_flatten() |>
      layer_batch_normalization() |>
      layer_dropout(0.3) |>
      layer_dense(1)
    step <- as_step(function(model, data) {
      errors <- function() op_subtract(model(data[[1]], training = TRUE), data[[2]])
      list(last = descend(model, \() op_mean(op_square(errors()))))
    })
    stepper <- Model("Stepper", train_step = step)
    compile(stepper(input, output), optimizer = optimizer_sgd(0.1, 0.5), loss = "mse")
  })
  x <- matrix(seq_len(46)^2 %% 9, 23)
  y <- numbers(23, 1)
  results <- results_of(start_cluster(size = 3, {
    result <- outcome_of(!!build, !!x, !!y, batch_size = 7, epochs = 2, shuffle = FALSE)$state
  }))
  reference <- eval(build)
  history <- fit(reference, x, y, batch_size = 7, epochs = 2, shuffle = FALSE)
  expect_equal(results[[3]], result_of(reference, history), tolerance = 1e-5)
  expect_identical(results[[1]], results[[3]])
})

test_in_full("losses and metrics get the rows of all workers, even when one has run out", {
  use_keras()
  shares <- list(some_batches(c(7, 1, 5, 4)), rev(some_batches(c(2, 8))))
  build <- function() {
    root <- function(y, pred) keras3::op_sqrt(keras3::op_mean((y - pred)^2))
    worst <- keras3::custom_metric("worst", \(y, pred) keras3::op_max(y - pred))
    small_model(keras3::layer_batch_normalization, root, "sgd", metrics = list(worst))
  }
  workers <- start_cluster({
    result <- outcome_of((!!build)(), replaying((!!shares)[[rank]]), epochs = 1)
  })
  state <- results_of(workers)[[2]]$state

  steps <- lapply(1:4, function(i) joined(c(shares[[1]][i], if (i <= 2) shares[[2]][i])))
  datasets <- lapply(steps, function(batch) {
    tfdatasets::tensors_dataset(reticulate::tuple(lapply(batch, as_float)))
  })
  reference <- build()
  data <- Reduce(\(a, b) a$concatenate(b), datasets)
  history <- fit(reference, data, epochs = 1, shuffle = FALSE, verbose = 0)
  expect_equal(state, result_of(reference, history), tolerance = 1e-5)
})
