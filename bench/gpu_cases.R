# The cases whose targets are for one GPU. On a CPU they run only if they are named.

gpu_case <- function(work, run, faster) {
  case(work, "fit()", "ms/step", run, faster = faster, for_gpu = TRUE)
}

# A race on one device, with a second row for a bare loop over the first `rows` of `data`, and a
# third for the time that the trainer waited between steps. `bare_within` is the second's target.
against_both <- function(build, data, rows, steps, from = "arrays", bare_within = NA, ...) {
  batch <- lapply(data, \(x) array(x[slice.index(x, 1) <= rows], c(rows, dim(x)[-1])))
  raced <- if (from == "arrays") {
    race(build, data[[1]], data[[2]], batch_size = rows, steps = steps, devices = 1, ...)
  } else {
    race(build, function() batch, steps = steps, devices = 1, ...)
  }
  timing <- 1000 * fit_report()$timing / fit_report()$steps
  bare_loop <- reticulate::import_from_path("bare", "bench")$bare_loop
  loop <- bare_loop(compiled(build), batch[[1]], batch[[2]], as.integer(steps))
  bare <- stats::median(replicate(3, loop()))
  data.frame(
    baseline = c("fit()", "a bare loop", "computing (idle time)"),
    is_speedup = c(TRUE, FALSE, FALSE),
    within = c(NA, bare_within, NA),
    ours = c(raced$ours, raced$ours, timing[["input"]]),
    theirs = c(raced$theirs, bare, timing[["computing"]])
  )
}

cases$gpu_arrays <- gpu_case("Small batches, arrays", faster = 5, function() {
  against_both(two_layers, random_batch(16 * 5000, 100), 16, 5000, grouping = c(1, 50))
})

cases$gpu_generator <- gpu_case("Small batches, R generator", faster = 15, function() {
  against_both(two_layers, random_batch(16, 100), 16, 2000, "generator", grouping = c(1, 20))
})

cases$gpu_convolutions <- gpu_case("A small convolutional network", faster = 1.3, function() {
  against_both(convolutions, random_batch(64 * 200, 32, 32, 3), 64, 200, grouping = c(1, 20))
})

cases$gpu_lstm <- gpu_case("An LSTM on text", faster = 1.3, function() {
  against_both(text_lstm, random_text(32 * 200, 100), 32, 200, grouping = c(1, 20))
})

cases$gpu_resnet <- gpu_case("ResNet-50, R generator", faster = 1, function() {
  build <- \() application_resnet50(weights = NULL, input_shape = c(224L, 224L, 3L), classes = 3L)
  against_both(build, random_batch(64, 224, 224, 3), 64, 100, "generator", bare_within = 1.1)
})

# fit() gets its checkpoints from callback_backup_and_restore().
cases$gpu_transformer <- gpu_case("A transformer, checkpoints", faster = 1, function() {
  data <- random_text(32 * 300, 256)
  against_both(transformer, data, 32, 300, bare_within = 1.1, has_checkpoints = TRUE)
})
