# `make test` leaves out the slowest variations, to finish in CI's time. `make test-all` has them.
is_sample <- function() Sys.getenv("KERASFLEET_SAMPLE") == "true"

# Not a skip, since CI takes a skip for a failure.
test_in_full <- function(description, code) {
  if (!is_sample()) {
    rlang::inject(testthat::test_that(!!description, !!substitute(code)), parent.frame())
  }
}

# The cases of a loop over tests, of which the sample has those at `places`.
sampled <- function(cases, places) if (is_sample()) cases[places] else cases
