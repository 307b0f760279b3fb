# The cases for fit_together(). cases.R says what a case is.

# Each fit of the loop stands alone, so five runs of it take five times as long as one.
together_against_loop <- function() {
  list(
    work = paste0("fit_together() of ", c(40, 200), " fits, with start-up"),
    theirs = grid_loop() * c(1, 5),
    ours = c(grid_together(1), grid_together(5))
  )
}

cases$together <- case("fit_together()", "a loop of fit()", "s", faster = 8, \() {
  c(together_against_loop(), list(faster = if (on_jax) c(10, 25) else c(8, 12)))
})

cases$gpu_together <- case(
  "fit_together() on a GPU",
  "a loop of fit()",
  "s",
  faster = 25,
  for_gpu = TRUE,
  together_against_loop
)

# The memory is that of the session and the trainer together.
cases$members <- case("fit_together() of 2,000 fits", "ten times 200", "s", within = 1, \() {
  measure <- function(runs) {
    session <- callr::r_bg(args = list(runs), function(runs) {
      source("bench/session.R")
      set_random_seed(1)
      grid_together(runs)
    })
    megabytes <- sum(peak_footprint(session))
    c(session$get_result(), megabytes)
  }
  list(
    work = paste("fit_together() of 2,000 fits:", c("time", "peak memory")),
    unit = c("s", "MB"),
    theirs = 10 * measure(5),
    ours = measure(50)
  )
})
