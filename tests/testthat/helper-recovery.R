# A model with all that a restart must get right: dropout, batch statistics and Adam.
fragile_model <- function() {
  small_model(
    middle = \(x) keras3::layer_dropout(keras3::layer_batch_normalization(x), 0.3),
    metrics = "mae"
  )
}

noisy_source <- function(n = 6, before = function(i, epoch) NULL, ...) {
  batch_source(n = n, ..., function(i, epoch) {
    before(i, epoch)
    list(numbers(8, 4, from = i) + stats::rnorm(32), numbers(8, 1, from = i))
  })
}

# All that an unbroken run and a mended one must agree on, to the bit.
result_of <- function(model, history = fit_report()$history) {
  slots <- lapply(model$optimizer$variables, as.array)
  list(weights = flat_weights(model), slots = unlist(slots), metrics = history$metrics)
}
