only_on("jax")

# What a user types. The first fit never ends by itself.
typed <- c(
  start = paste(
    "library(keras3); library(kerasfleet); model <- keras_model_sequential(1) |> layer_dense(1);",
    "compile(model, loss = \\(y, pred) op_square(y - pred)); batches <- \\() list(1:4, 1:4)"
  ),
  fit = "h <- fit_distributed(model, batches, steps_per_epoch = 500, epochs = 1e6, devices = 2)",
  look = paste(
    'cat("kept", fit_report()$status, length(fit_report()$history$metrics$loss) > 0,',
    'exists("h"), "\\n")'
  ),
  again = 'fit_distributed(model, batches, steps_per_epoch = 2); cat("then", fit_report()$status)'
)

test_that("in a terminal, Ctrl-C gives back the prompt, and the report has the history", {
  skip_on_cran()
  skip_on_os("windows")
  terminal <- processx::process$new(
    file.path(R.home("bin"), "R"),
    c("--quiet", "--no-save"),
    env = child_env(TERM = "xterm"),
    pty = TRUE,
    cleanup_tree = TRUE
  )
  withr::defer(end_r(terminal))
  screen <- ""
  await <- function(pattern) {
    wait_until(function() grepl(pattern, screen <<- paste0(screen, terminal$read_output())))
  }
  type <- function(name) terminal$write_input(paste0(typed[[name]], "\n"))
  type("start")
  type("fit")
  await("Epoch 2/1000000 - ")
  terminal$write_input("\003")
  await("Interrupted after [0-9]+ steps.*> $")
  type("look")
  type("again")
  await("then completed")
  expect_match(screen, "kept interrupted TRUE FALSE")
  expect_match(screen, "fit_report()$history`", fixed = TRUE)
  expect_match(screen, "/500 ETA")
})

test_in_full("in Jupyter, the interrupt button gives back the kernel, and keeps the history", {
  use_keras()
  run <- processx::run(
    reticulate::py_exe(),
    c(test_path("fixtures", "notebook.py"), file.path(R.home("bin"), "R"), typed),
    env = child_env(),
    timeout = 120,
    cleanup_tree = TRUE
  )
  expect_match(run$stdout, "kept interrupted TRUE FALSE.*then completed")
})

test_in_full("Ctrl-Z in a shell suspends the trainer too, and `fg` lets both go on", {
  skip_on_cran()
  skip_on_os(c("windows", "mac"))
  folder <- withr::local_tempdir()
  script <- write_script(
    path = file.path(folder, "fit.R"),
    quote({
      waiting <- callback_lambda(on_epoch_end = function(epoch, logs) {
        cat("epoch", epoch, "is over\n")
        wait_until(\() file.exists("go on"))
      })
      fit_distributed(
        small_model(),
        cycling(),
        steps_per_epoch = 3,
        epochs = 2,
        callbacks = waiting
      )
      cat("ended", fit_report()$status, fit_report()$restarts, "\n")
    })
  )
  shell <- processx::process$new(
    "bash",
    c("--norc", "-i"),
    wd = folder,
    env = child_env(),
    pty = TRUE,
    cleanup_tree = TRUE
  )
  withr::defer(end_r(shell))
  screen <- ""
  await <- function(pattern) {
    wait_until(\() grepl(pattern, screen <<- paste0(screen, shell$read_output())), log = screen)
  }
  shell$write_input(sprintf("%s/Rscript %s\n", R.home("bin"), script))
  await("epoch 1 is over")
  trainer <- trainer_of(shell$get_pid())
  for (time in 1:2) {
    screen <- ""
    shell$write_input("\032")
    await("Stopped")
    expect_no_error(wait_until(\() ps::ps_status(trainer) == "stopped", 10))
    shell$write_input("fg\n")
    expect_no_error(wait_until(\() ps::ps_status(trainer) != "stopped", 10))
  }
  file.create(file.path(folder, "go on"))
  expect_no_error(await("ended completed 0"))
})

test_in_full("R's help server, from which RStudio's Viewer reads, answers during a fit", {
  script <- start_script({
    testthat::local_mocked_bindings(
      getThemeInfo = \() list(),
      readRStudioPreference = \(name, default) default,
      .package = "rstudioapi",
      .env = globalenv()
    )
    reader <- NULL
    options(viewer = function(page, ...) {
      path <- sub(tempdir(), "session", file.path(dirname(page), "metrics.json"), fixed = TRUE)
      url <- sprintf("http://127.0.0.1:%d/%s", tools::startDynamicHelp(NA), path)
      code <- sprintf("writeLines(readLines('%s'), 'part'); file.rename('part', 'served')", url)
      rscript <- file.path(R.home("bin"), "Rscript")
      reader <<- processx::process$new(rscript, c("-e", code), env = c("current", no_proxy = "*"))
    })
    batches <- cycling()
    model <- small_model()
    fit_here(
      model,
      batches,
      steps_per_epoch = 200,
      epochs = 1e4,
      devices = 1,
      verbose = 0,
      view_metrics = TRUE,
      callbacks = callback_lambda(on_epoch_end = function(epoch, logs) {
        model$stop_training <- file.exists("served")
      }),
      control = on_thread(time_limit = 60)
    )
    stopifnot(model$stop_training, any(grepl("loss", readLines("served"))))
  })
  expect_script_succeeds(script)
})
