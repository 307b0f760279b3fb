# The cases for what fleet_map() and loaders cost by themselves. cases.R says what a case is.

cases$empty <- case("An empty item of fleet_map()", "mirai_map()", "ms", within = 5, \() {
  mirai::daemons(1)
  on.exit(mirai::daemons(0))
  # Each item gives the time, so that start-up does not count.
  per_item <- function(map) {
    \() 1000 * mean(diff(unlist(map(1:1000, function(i) as.numeric(Sys.time())))[-(1:50)]))
  }
  alternating(
    theirs = per_item(\(...) mirai::mirai_map(...)[]),
    ours = per_item(\(...) suppressMessages(fleet_map(..., devices = 1)))
  )
})

cases$loaders <- case("16x100 batches, two loaders", "a generator", "ms/step", within = 1.5, \() {
  batch <- random_batch(16, 100)
  timed <- \(data) \() steady(fit_distributed, compiled(two_layers), data, steps = 5000)
  source <- batch_source(\(...) batch, 5000, workers = 2)
  with_fleet(alternating(theirs = timed(\() batch), ours = timed(source)))
})

# The memory is that of the session and its runner together, above what they need for no result.
cases$result <- case(
  "Peak memory for a stored result of 480 MB",
  "its size",
  "MB",
  within = 2.5,
  backends = "jax",
  \() {
    peak_for <- function(values) {
      session <- callr::r_bg(args = list(values), function(values) {
        kerasfleet::fleet_map(values, stats::runif, checkpoint = tempfile())
        Sys.sleep(0.2)
      })
      sum(peak_footprint(session, pause = 0.005))
    }
    list(theirs = 6e7 * 8 / 2^20, ours = peak_for(6e7) - peak_for(1))
  }
)
