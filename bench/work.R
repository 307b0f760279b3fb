# The models and the data of the benchmarks.

compiled <- function(build, ...) {
  compile(build(), optimizer = "adam", loss = "mse", ...)
}

random_batch <- function(...) {
  list(array(stats::runif(prod(...)), c(...)), matrix(stats::rnorm(3 * ..1), ..1))
}

two_layers <- function(input = keras_model_sequential(100)) {
  input |>
    layer_dense(32, activation = "relu") |>
    layer_dense(3)
}

pooled <- function() {
  two_layers(keras_model_sequential(c(128, 128, 3)) |> layer_global_average_pooling_2d())
}

convolutions <- function() {
  keras_model_sequential(c(32, 32, 3)) |>
    layer_conv_2d(32, 3, activation = "relu") |>
    layer_conv_2d(32, 3, activation = "relu") |>
    layer_global_average_pooling_2d() |>
    layer_dense(3)
}

# A model with about `side` squared weights.
square <- function(side) {
  keras_model_sequential(side) |> layer_dense(side, kernel_initializer = "zeros") |> layer_dense(3)
}

# A fit of 150 steps, and an evaluation, of a new model.
short_fit <- function(data, fitter = fit_distributed, evaluator = evaluate_distributed) {
  model <- compiled(two_layers)
  fitter(model, data[[1]], data[[2]], epochs = 3, verbose = 0)
  evaluator(model, data[[1]], data[[2]], verbose = 0)
}

# Cross-validates eight learning rates on five folds of `quakes`. Each fit has 500 steps.
grid_search <- function(
  fitter = fit_distributed,
  evaluator = evaluate_distributed,
  rates = grid_rates,
  folds = 1:5,
  ...
) {
  x <- grid_x
  y <- datasets::quakes$mag
  score <- function(rate, fold) {
    model <- grid_model(rate, ...)
    held_out <- grid_folds == fold
    fitter(model, x[!held_out, ], y[!held_out], epochs = 20, verbose = 0)
    evaluator(model, x[held_out, ], y[held_out], verbose = 0)$loss
  }
  outer(rates, folds, Vectorize(score))
}

grid_x <- scale(as.matrix(datasets::quakes[c("lat", "long", "depth", "stations")]))
grid_folds <- rep_len(1:5, nrow(grid_x))
grid_rates <- 10^seq(-4, -1, length.out = 8)

grid_model <- function(rate, ...) {
  keras_model_sequential(4) |>
    layer_dense(32, activation = "relu") |>
    layer_batch_normalization() |>
    layer_dense(32, activation = "relu") |>
    layer_batch_normalization() |>
    layer_dense(1) |>
    compile(optimizer = optimizer_adam(rate), loss = "mse", ...)
}

# The seconds of the same search by fit_together().
grid_together <- function(runs) {
  grid <- data.frame(rate = grid_rates)
  y <- datasets::quakes$mag
  seconds_of(fit_together(grid_model, grid_x, y, grid, grid_folds, runs, epochs = 20))
}

# The seconds of one run of the search by fit(), in the faster of its two ways.
grid_loop <- function() {
  set_random_seed(1) # Neither side is charged for what Keras sets up once.
  grid_search(fit, evaluate, 0.01, 1)
  loop <- \(steps) seconds_of(grid_search(fit, evaluate, steps_per_execution = steps))
  min(loop(1L), loop(25L))
}

# A fixed amount of arithmetic that takes this long on a core of its own.
computation <- function(seconds) {
  work <- function(n) {
    for (i in seq_len(n)) {
      sqrt(i)
    }
  }
  work(1e5)
  n <- 2e6 * seconds / stats::median(replicate(5, seconds_of(work(2e6))))
  function() work(n)
}

random_text <- function(rows, length) {
  list(matrix(sample.int(20000, rows * length, TRUE) - 1L, rows), random_batch(rows, 1)[[2]])
}

text_lstm <- function() {
  keras_model_sequential(100, input_dtype = "int32") |>
    layer_embedding(20000, 128) |>
    layer_lstm(128) |>
    layer_dense(3)
}

# Twelve blocks of this width have about 100 million weights.
transformer <- function(width = 768, blocks = 12) {
  tokens <- keras_input(256, dtype = "int32")
  x <- layer_embedding(tokens, 20000, width)
  for (block in seq_len(blocks)) {
    normal <- layer_layer_normalization(x)
    x <- x + layer_multi_head_attention(num_heads = 12, key_dim = width / 12)(normal, normal)
    x <- x + layer_layer_normalization(x) |> layer_dense(4 * width, "gelu") |> layer_dense(width)
  }
  keras_model(tokens, x |> layer_global_average_pooling_1d() |> layer_dense(3))
}
