# What a user types. The first fit never ends by itself.
typed <- c(
  start = paste(
    "library(keras3); library(kerasfleet); model <- keras_model_sequential(1) |> layer_dense(1);",
    "compile(model, loss = \\(y, pred) op_square(y - pred)); batches <- \\() list(1:4, 1:4)"
  ),
  fit = "h <- fit_distributed(model, batches, steps_per_epoch = 500, epochs = 1e6, devices = 2)",
  look = 'cat("kept", fit_report()$status, length(h$metrics$loss) > 0, "\\n")',
  again = 'fit_distributed(model, batches, steps_per_epoch = 2); cat("then", fit_report()$status)'
)

test_that("in a terminal, Ctrl-C gives back the prompt and the history", {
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
  expect_match(screen, "kept interrupted TRUE")
  expect_match(screen, "/500 ETA")
})

test_in_full("in Jupyter, the interrupt button gives back the kernel and the history", {
  use_keras()
  run <- processx::run(
    reticulate::py_exe(),
    c(test_path("fixtures", "notebook.py"), file.path(R.home("bin"), "R"), typed),
    env = child_env(),
    timeout = 120,
    cleanup_tree = TRUE
  )
  expect_match(run$stdout, "kept interrupted TRUE.*then completed")
})
