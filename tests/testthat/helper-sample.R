# `make test` leaves out the slowest variations, to finish in CI's time. `make test-all` has them.
is_sample <- function() Sys.getenv("KERASFLEET_SAMPLE") == "true"

# Makes a test_that() that leaves its test out if `condition()`. CI would take a skip for a failure.
test_unless <- function(condition) {
  function(description, code) {
    if (!condition()) {
      rlang::inject(testthat::test_that(!!description, !!substitute(code)), parent.frame())
    }
  }
}

test_in_full <- test_unless(is_sample)
test_on_tensorflow <- test_unless(on_jax)
test_on_jax <- test_unless(Negate(on_jax))

# The cases of a loop over tests, of which the sample has those at `places`.
sampled <- function(cases, places) if (is_sample()) cases[places] else cases
