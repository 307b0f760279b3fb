# `log` is evaluated only for the error.
wait_until <- function(condition, seconds = 90, log = "") {
  deadline <- Sys.time() + seconds
  while (!isTRUE(condition())) {
    if (Sys.time() > deadline) {
      stop("Timed out waiting for ", deparse1(body(condition)), "\n", log)
    }
    Sys.sleep(0.02)
  }
}

# ps fails if any process of the machine ends while it reads them all.
children_of <- function(pid = Sys.getpid(), tries = 5) {
  tryCatch(
    ps::ps_children(ps::ps_handle(pid), recursive = TRUE),
    os_error = function(condition) if (tries > 1) children_of(pid, tries - 1) else stop(condition)
  )
}

trainer_of <- function(pid = Sys.getpid()) {
  is_trainer <- function(process) {
    command <- tryCatch(ps::ps_cmdline(process), error = function(e) "")
    any(grepl("run_trainer", command))
  }
  Find(is_trainer, children_of(pid))
}

has_ended <- function(process) {
  tryCatch(!ps::ps_is_running(process) || ps::ps_status(process) == "zombie", error = \(e) TRUE)
}

# Writes `code` as a script that has the packages and these helpers.
write_script <- function(code, path, packages = c("keras3", "kerasfleet")) {
  helpers <- normalizePath(Sys.glob(testthat::test_path("helper-*.R")))
  writeLines(
    c(
      sprintf("suppressPackageStartupMessages(library(%s))", packages),
      sprintf("source(%s)", vapply(helpers, deparse, "")),
      unlist(lapply(as.list(code)[-1], deparse))
    ),
    path
  )
  path
}

child_env <- function(...) {
  c(
    "current",
    R_LIBS = paste(.libPaths(), collapse = .Platform$path.sep),
    PYTHONPATH = normalizePath(testthat::test_path("fixtures", "one-backend")),
    PYTHONFAULTHANDLER = "1", # After a segfault, the output then shows each thread's stack.
    TESTTHAT = "",
    ...
  )
}

# Runs a block of code under Rscript, in a process group and a folder of its own.
start_script <- function(
  code,
  ...,
  folder = withr::local_tempdir(.local_envir = frame),
  env = character(),
  log = "log",
  prefix = NULL,
  frame = parent.frame()
) {
  testthat::skip_on_cran()
  testthat::skip_on_os("windows")
  log <- file.path(folder, log)
  script <- write_script(rlang::enexpr(code), paste0(log, ".R"), ...)
  command <- c(prefix, file.path(R.home("bin"), "Rscript"), script)
  process <- processx::process$new(
    command[[1]],
    command[-1],
    wd = folder,
    env = child_env(env),
    stdout = log,
    stderr = "2>&1",
    cleanup_tree = TRUE
  )
  withr::defer(end_r(process), frame)
  output <- function() paste(readLines(log, warn = FALSE), collapse = "\n")
  list(
    process = process,
    pid = process$get_pid(),
    folder = folder,
    output = output,
    await = function(text) {
      wait_until(\() grepl(text, output(), fixed = TRUE) || !process$is_alive(), log = output())
      if (!grepl(text, output(), fixed = TRUE)) stop("No `", text, "` in:\n", output())
    },
    finish = function(seconds = 120) {
      wait_until(function() !process$is_alive(), seconds, output())
      process$get_exit_status()
    },
    read = function(file) readRDS(file.path(folder, file))
  )
}

expect_script_succeeds <- function(script, ...) {
  status <- script$finish(...)
  testthat::expect(identical(status, 0L), paste0("Status ", status, ":\n", script$output()))
}

signal_group <- function(pid, signal) {
  processx::run("bash", c("-c", sprintf("kill -%s -- -%d", signal, pid)), timeout = 10)
}

# All that a fit could leave behind in this process. Python also lists, for good and as a "Dummy",
# each thread of TensorFlow's own pool on which a module has been imported or a line logged.
traces_of_fits <- function() {
  threads <- vapply(reticulate::import("threading")$enumerate(), \(thread) thread$name, "")
  threads <- threads[!startsWith(threads, "Dummy-")]
  files <- ps::ps_open_files(ps::ps_handle())$path
  list(
    children = length(children_of()),
    threads = threads,
    unnamed_files = sum(grepl("(deleted)", files, fixed = TRUE)),
    files = setdiff(dir(tempdir(), recursive = TRUE, all.files = TRUE), "")
  )
}

# Leaves Python objects that hold R functions, and that only Python's cycle collector can free.
# Its next run is left to whichever other thread allocates while R sleeps.
leave_garbage <- function(seconds = 0.3) {
  collector <- reticulate::import("gc")
  new_holder <- reticulate::import("types")$SimpleNamespace
  collector$disable()
  for (i in 1:80) {
    holder <- new_holder(action = function() i)
    holder$itself <- holder
  }
  rm(holder)
  gc()
  # Sets the count of new objects above that at which Python collects.
  reticulate::py_run_string("for _ in range(3000): cycle = []; cycle.append(cycle)", local = TRUE)
  collector$enable()
  Sys.sleep(seconds)
}

# Has trainers keep their compiled steps where they do for users; see setup.R.
local_default_cache <- function(frame = parent.frame()) {
  withr::local_envvar(JAX_COMPILATION_CACHE_DIR = NA, .local_envir = frame)
}
