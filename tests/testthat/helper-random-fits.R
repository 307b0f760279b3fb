# Random small fits, each made from a seed. A choice is a name in one of these lists.

random_layers <- list(
  dense = \(x) keras3::layer_dense(x, 5, activation = "tanh"),
  penalised = \(x) keras3::layer_dense(x, 4, kernel_regularizer = "l2"),
  activity = \(x) keras3::layer_dense(x, 4, activity_regularizer = "l2"),
  layer_norm = \(x) keras3::layer_layer_normalization(x),
  batch_norm = \(x) keras3::layer_batch_normalization(x, momentum = 0.5, epsilon = 0.1),
  r_code = \(x) keras3::layer_lambda(x, \(x) x * keras3::op_sigmoid(x)),
  residual = \(x) x + keras3::layer_dense(x, x$shape[[2]], activation = "tanh"),
  convolution = \(x) keras3::layer_flatten(keras3::layer_conv_1d(as_sequence(x), 2, 2)),
  recurrent = \(x) keras3::layer_gru(as_sequence(x), 3),
  attention = function(x) {
    x <- as_sequence(x)
    keras3::layer_global_average_pooling_1d(keras3::layer_attention(list(x, x)))
  },
  summed_penalty = function(x) {
    penalty <- keras3::Layer("Penalty", call = function(x) {
      self$add_loss(keras3::op_sum(x^2) / 100)
      x
    })
    penalty(x)
  }
)

as_sequence <- function(x) keras3::layer_repeat_vector(x, 3)

# These three lists hold functions of one-hot targets and of probabilities.
random_losses <- list(
  mse = \(reduction) keras3::loss_mean_squared_error(reduction = reduction),
  huber = \(reduction) keras3::loss_huber(reduction = reduction),
  crossentropy = \(reduction) keras3::loss_categorical_crossentropy(reduction = reduction),
  focal = \(reduction) keras3::loss_binary_focal_crossentropy(reduction = reduction),
  cosine = \(reduction) keras3::loss_cosine_similarity(reduction = reduction),
  hinge = \(reduction) keras3::loss_squared_hinge(reduction = reduction),
  r_rows = \(reduction) \(y, p) keras3::op_mean((as_float(y) - p)^2, axis = -1),
  r_centred = function(reduction) {
    \(y, p) keras3::op_mean((as_float(y) - p + keras3::op_mean(p, axis = 1))^2, axis = -1)
  }
)

scalar_losses <- list(
  dice = \(reduction) keras3::loss_dice(reduction = reduction),
  tversky = \(reduction) keras3::loss_tversky(reduction = reduction),
  r_sum = \(reduction) \(y, p) keras3::op_sum((as_float(y) - p)^2) / 4,
  r_root = \(reduction) \(y, p) keras3::op_sqrt(keras3::op_mean((as_float(y) - p)^2))
)

random_metrics <- list(
  mae = \() "mae",
  rmse = \() keras3::metric_root_mean_squared_error(name = "rmse"),
  kl = \() keras3::metric_kl_divergence(name = "kl"),
  pearson = \() keras3::metric_pearson_correlation(name = "pearson"),
  r_worst = \() keras3::custom_metric("worst", \(y, p) keras3::op_max(as_float(y) - p)),
  r_ratio = function() {
    keras3::custom_metric("ratio", \(y, p) keras3::op_sum(p^2) / keras3::op_sum(1 + as_float(y)))
  }
)

as_float <- function(x) keras3::op_cast(x, "float32")

# Adam is left out: it turns the rounding of a zero gradient into a whole step.
random_optimizers <- list(
  momentum = \() keras3::optimizer_sgd(0.01, momentum = 0.9),
  clipped = \() keras3::optimizer_sgd(0.1, global_clipnorm = 0.1),
  adagrad = \() keras3::optimizer_adagrad(0.02),
  accumulating = \() keras3::optimizer_sgd(0.02, gradient_accumulation_steps = 2)
)

random_case <- function(seed) {
  pick <- function(choices, n = 1) choices[sample.int(length(choices), n)]
  withr::with_seed(seed, {
    weights <- pick(c("none", "none", "sample", "class"))
    source <- pick(c("arrays", "generator", "batch_source", "dataset", "sparse"))
    list(
      seed = seed,
      layers = pick(names(random_layers), pick(1:3)),
      # Keras cannot weight a single value by rows.
      loss = pick(names(c(random_losses, if (weights == "none") scalar_losses))),
      reduction = pick(c("sum_over_batch_size", "sum", "mean_with_sample_weight")),
      metrics = pick(names(random_metrics), 2),
      optimizer = pick(names(random_optimizers)),
      weights = weights,
      source = source,
      type = pick(c("R", if (source != "sparse") c("uint8", "bool", "float16", "float64"))),
      rows = pick(9:24),
      batch_size = pick(2:9),
      devices = pick(c(1, 2, 2, 3, 3))
    )
  })
}

random_model <- function(case) {
  keras3::set_random_seed(case$seed)
  inputs <- keras3::keras_input(4)
  hidden <- Reduce(\(x, name) random_layers[[name]](x), case$layers, inputs)
  model <- keras3::keras_model(inputs, keras3::layer_dense(hidden, 3, activation = "softmax"))
  keras3::compile(
    model,
    optimizer = random_optimizers[[case$optimizer]](),
    loss = c(random_losses, scalar_losses)[[case$loss]](case$reduction),
    metrics = unname(lapply(random_metrics[case$metrics], \(make) make())),
    weighted_metrics = list("mse")
  )
  model
}

# `x`, `y` and perhaps `sample_weight`, for some of the rows.
random_arrays <- function(case, rows = seq_len(case$rows)) {
  x <- round(2 * abs(numbers(case$rows, 4, from = case$seed)))[rows, , drop = FALSE]
  y <- diag(3)[1 + (rows * case$seed + rows %/% 2) %% 3, , drop = FALSE]
  typed <- function(x) if (case$type == "R") x else reticulate::np_array(x, case$type)
  c(
    list(x = typed(x), y = if (case$weights == "class") y else typed(y)),
    if (case$weights == "sample") list(sample_weight = array(0.5 + rows %% 3))
  )
}

# The arguments that give fit_distributed() the rows of random_arrays() from the case's source.
random_source <- function(case) {
  arrays <- random_arrays(case)
  rows <- split(seq_len(case$rows), (seq_len(case$rows) - 1) %/% case$batch_size)
  batches <- lapply(unname(rows), random_arrays, case = case)
  switch(
    case$source,
    arrays = c(arrays, batch_size = case$batch_size),
    sparse = c(
      utils::modifyList(arrays, list(x = Matrix::Matrix(arrays$x, sparse = TRUE))),
      batch_size = case$batch_size
    ),
    generator = list(x = replaying(batches)),
    batch_source = list(x = batch_source(\(i, epoch) batches[[i]], length(batches))),
    dataset = {
      slices <- tfdatasets::tensor_slices_dataset(reticulate::tuple(unname(arrays)))
      list(x = tfdatasets::dataset_batch(slices, case$batch_size))
    }
  )
}
