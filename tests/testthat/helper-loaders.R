# Opens a batch_source() without a fit. Returns a function that draws one epoch's batches.
local_loaders <- function(fn, n = 2, workers = 2, ..., setup = NULL, frame = parent.frame()) {
  testthat::skip_on_cran()
  testthat::skip_on_os("windows")
  source <- kerasfleet::batch_source(fn, n, workers, setup = setup)
  supplier <- asNamespace("kerasfleet")$new_supplier(source, kerasfleet::fleet_control(...), NULL)
  withr::defer(supplier$close(), frame)
  supplier$open()
  function(epoch = 1) {
    setTimeLimit(elapsed = 90)
    on.exit(setTimeLimit())
    request <- list(name = "training", seed = 1, epoch = epoch, stride = 1L, last = n)
    lapply(seq_len(n), function(i) supplier$draw(c(request, index = i)))
  }
}

random_batch <- function(i, epoch) list(stats::runif(2), i)

signal_all <- function(processes, signal) {
  for (process in processes) {
    ps::ps_send_signal(process, ps::signals()[[signal]])
  }
}
