# `make test` runs a sample of the tests, to finish in CI's time. `make test-all` runs them all.
# The functions here are the marks that choose the sample.
is_sample <- function() Sys.getenv("KERASFLEET_SAMPLE") %in% c("true", "guarantees")

# Stands in for test_that(). tools/test.R counts these skips apart from all others.
leave_out <- function(description, code) {
  testthat::test_that(description, testthat::skip("Left out by a mark"))
}

# At the top of a file: the sample runs that file's tests on this backend alone.
sample_on <- function(backend, env = parent.frame()) {
  if (is_sample() && on_jax() != (backend == "jax")) {
    env$test_that <- leave_out
  }
}

# At the top of a file whose subject is the same on both backends: its tests run on this one alone.
only_on <- function(backend, env = parent.frame()) {
  if (on_jax() != (backend == "jax")) {
    env$test_that <- env$test_in_full <- leave_out
  }
}

guarantees <- c("never hangs", "same answer", "every batch once", "work is kept", "nothing is left")

# A test of the guarantee with that `name`. It runs on both backends, whatever its file says.
test_guarantee <- function(name, description, code) {
  description <- sprintf("%s: %s", match.arg(name, guarantees), description)
  rlang::inject(testthat::test_that(!!description, !!substitute(code)), parent.frame())
}

# The smallest sample has only those tests.
if (Sys.getenv("KERASFLEET_SAMPLE") == "guarantees") {
  test_that <- leave_out
}

# A test that the sample leaves out.
test_in_full <- if (is_sample()) leave_out else testthat::test_that

# The cases of a loop over tests, of which the sample has those at `places`.
sampled <- function(cases, places) {
  if (!is_sample()) {
    return(cases)
  }
  leave_out(sprintf("%d more cases", length(cases) - length(places)))
  cases[places]
}

# Makes a test_that() for a test that has no meaning unless `condition()`.
test_if <- function(condition) {
  function(description, code) {
    if (condition()) {
      rlang::inject(test_that(!!description, !!substitute(code)), parent.frame())
    }
  }
}

test_on_tensorflow <- test_if(Negate(on_jax))
test_on_jax <- test_if(on_jax)
