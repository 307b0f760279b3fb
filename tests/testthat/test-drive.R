# Replaces the Python core by one whose run makes `requests`, and is then done. Returns an
# environment with the `arguments` that the run was given, and its final `status`.
local_fake_core <- function(requests = list(), frame = parent.frame()) {
  seen <- rlang::env(status = "completed")
  run <- list(
    advance = function(...) {
      request <- if (length(requests)) requests[[1]] else list(what = "done")
      requests <<- requests[-1]
      request
    },
    stop = function(status, reason = "") seen$status <- status,
    outcome = function() list(status = seen$status, steps = 3L, value = "logs")
  )
  new_run <- function(job, object, arguments) {
    seen$arguments <- arguments
    run
  }
  testthat::local_mocked_bindings(core = function() list(Run = new_run), .env = frame)
  seen
}

drive_fake <- function(display = function(request) NULL) {
  arguments <- list(control = unclass(kerasfleet::fleet_control()), verbose = 0)
  asNamespace("kerasfleet")$drive("fit", NULL, arguments, list(), display)
}

test_that("an unknown kind of request is an internal error, and stops the run", {
  seen <- local_fake_core(list(list(what = "dance")))
  error <- expect_error(drive_fake(), "dance", class = "kerasfleet_error_internal")
  expect_s3_class(error, "kerasfleet_error")
  expect_equal(error$call, quote(drive_fake()), ignore_attr = TRUE)
  expect_equal(seen$status, "interrupted")
})

test_that("the display gets the requests about progress and the run's end, and no others", {
  kinds <- c("open", "progress", "wait", "epoch", "pass")
  local_fake_core(lapply(kinds, \(what) list(what = what)))
  shown <- NULL
  drive_fake(\(request) shown <<- c(shown, request$what))
  expect_equal(shown, c("progress", "epoch", "pass", "done"))
})

test_that("a run returns its own report, even if the session's latest is another", {
  local_fake_core()
  result <- drive_fake(\(request) the$report <- new_report(list(status = "failed")))
  expect_equal(result$report[c("status", "steps")], list(status = "completed", steps = 3L))
  expect_equal(result$value, "logs")
})

test_that("the core is sent each of its settings, also those that are NULL", {
  seen <- local_fake_core()
  drive_fake()
  expect_named(seen$arguments$control, setdiff(names(formals(fleet_control)), "on_interrupt"))
})
