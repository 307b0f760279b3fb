sample_on("tensorflow")

verdicts <- function(findings) rlang::set_names(findings$verdict, findings$check)

test_that("a healthy machine gets a real all-reduce and a real fit", {
  use_keras()
  expect_output(findings <- fleet_doctor(), "ok +A short fit: the right answer on CPU:0, CPU:1")
  expect_equal(
    verdicts(findings)[[if (on_jax()) "All-reduce" else "All-reduce without NCCL"]],
    "ok"
  )
  expect_equal(verdicts(findings)[["A deterministic softmax fit"]], "ok")
  expect_false("failed" %in% findings$verdict)
  expect_length(children_of(), 0)
})

fake_program <- function(name, code, frame = parent.frame()) {
  path <- file.path(withr::local_tempdir(.local_envir = frame), name)
  writeLines(c("#!/bin/sh", code), path)
  Sys.chmod(path, "755")
  path
}

test_in_full("a Python that is missing, hangs or crashes is a finding", {
  skip_on_cran()
  skip_on_os("windows")
  pid_file <- withr::local_tempfile()
  pythons <- c(
    "no/such/python" = "no/such/python",
    "no answer in 5 s" = fake_program("python", paste("echo $$ >", pid_file, "; exec sleep 600")),
    "killed by signal 11" = fake_program("python", "kill -SEGV $$")
  )
  for (i in seq_along(pythons)) {
    local_mocked_bindings(chosen_python = function() pythons[[i]])
    expect_output(findings <- fleet_doctor(timeout = 5), "Fix: Point RETICULATE_PYTHON")
    expect_equal(unname(verdicts(findings)[c("Python", "A short fit")]), c("failed", "skipped"))
    expect_match(findings$detail[findings$check == "Python"], names(pythons)[[i]])
  }
  expect_false(as.integer(readLines(pid_file)) %in% subset(ps::ps(), status != "zombie")$pid)
})

test_that("another Python does not pass for the chosen one", {
  skip_on_cran()
  skip_on_os("windows")
  withr::local_envvar(RETICULATE_PYTHON = fake_program("python", "exit 0"))
  other <- list(python = "/other/python", version = "3.12")
  local_mocked_bindings(py_config = function() other, .package = "reticulate")
  expect_equal(probe_python()$verdict, "failed")
  expect_match(probe_python()$detail, "took /other/python")
})

test_that("a backend that crashes on import is a finding", {
  use_keras()
  folder <- withr::local_tempdir()
  writeLines(
    "import ctypes; ctypes.string_at(0)",
    file.path(folder, paste0(chosen_backend(), ".py"))
  )
  withr::local_envvar(PYTHONPATH = folder)
  expect_output(findings <- fleet_doctor(), "killed by signal 11")
  expect_equal(verdicts(findings)[["A short fit"]], "skipped")
})

test_that("a library that is there but cannot be imported is named, with NumPy's version", {
  use_keras()
  folder <- withr::local_tempdir()
  backend <- chosen_backend()
  writeLines("raise AttributeError('no such name')", file.path(folder, paste0(backend, ".py")))
  withr::local_envvar(PYTHONPATH = folder)
  expect_output(findings <- fleet_doctor())
  failed <- findings[findings$verdict == "failed", ]
  versions <- lapply(c(backend, "numpy"), \(name) reticulate::import(name)$`__version__`)
  expected <- paste(backend_title(), "%s is installed, but cannot be imported with NumPy %s")
  expect_match(failed$detail, do.call(sprintf, c(expected, versions)), fixed = TRUE)
  expect_match(failed$fix, "^Install a NumPy")
})

test_in_full("an error in tracing is not blamed on the devices", {
  use_keras()
  folder <- withr::local_tempdir()
  breaking <- c("import keras", "keras.layers.Dense.call = lambda self, inputs: 1 / 0")
  writeLines(breaking, file.path(folder, "breaking.py"))
  profile <- file.path(folder, "profile.R")
  hook <- 'setHook("reticulate.onPyInit", \\() reticulate::import_from_path("breaking", "%s"))'
  writeLines(sprintf(hook, folder), profile)
  local_mocked_bindings(
    start_r = local({
      original <- start_r
      \(code, ...) original(sprintf('source("%s"); %s', profile, code), ...)
    })
  )
  expect_output(findings <- fleet_doctor())
  failed <- findings[findings$verdict == "failed", ]
  expect_match(failed$detail, "division by zero")
  expect_identical(failed$fix, rep(report_fix, 3))
})

test_that("little shared memory, and GPU memory held by the session, are warnings", {
  skip_on_os("windows")
  expect_match(check_shared_memory(64 * 2^20)$fix, "shm-size")
  smi <- fake_program("nvidia-smi", sprintf("echo '1, 500'; echo '%d, 39000'", Sys.getpid()))
  withr::local_path(dirname(smi))
  expect_equal(check_session_memory()[1:2], list(verdict = "warning", detail = "39000 MB"))
})
