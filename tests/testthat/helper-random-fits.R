# Random small fits, each made from a seed. A choice is a name in one of these lists.

mixing_layers <- list(
  centred = \(x) keras3::layer_lambda(x, \(x) x - keras3::op_mean(x, axis = 1) / 2),
  capped = \(x) keras3::layer_lambda(x, \(x) x / keras3::op_maximum(keras3::op_max(x), 1)),
  running_sum = \(x) keras3::layer_lambda(x, \(x) keras3::op_cumsum(x, axis = 1) / 4)
)

random_layers <- list(
  dropout = \(x) keras3::layer_dropout(x, 0.3),
  noise = \(x) keras3::layer_gaussian_noise(x, 0.2),
  recurrent_dropout = \(x) keras3::layer_lstm(as_sequence(x), 3, dropout = 0.3),
  r_noise = function(x) {
    jitter <- keras3::Layer(
      "Jitter",
      initialize = function() {
        super$initialize()
        self$seeds <- keras3::random_seed_generator(1)
      },
      call = \(x) x * keras3::random_uniform(list(keras3::op_shape(x)[[1]], 1L), seed = self$seeds)
    )
    jitter(x)
  },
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
  },
  # Whether this sees a number depends on the source, so it is only used with arrays.
  static_rows = \(x) keras3::layer_lambda(x, \(x) x * (1 + (x$shape[[1]] %||% 0) / 10))
)
random_layers <- c(random_layers, mixing_layers)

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
  },
  r_own_variable = \() summing_metric("own", \() keras3::keras_variable(0, trainable = FALSE)),
  r_matrix = \() summing_metric("matrix", NULL)
)

# Its state is the `variable()`, or else a matrix of the kind that metrics usually have.
summing_metric <- function(name, variable) {
  new_metric <- keras3::Metric(
    "Summing",
    initialize = function() {
      super$initialize(name = name)
      self$total <- if (is.null(variable)) self$add_weight(c(2L, 2L), "zeros") else variable()
    },
    update_state = function(y_true, y_pred, sample_weight = NULL) {
      self$total$assign_add((self$total * 0 + 1) * keras3::op_sum(y_pred^2))
    },
    result = function() self$total + 0
  )
  new_metric()
}

as_float <- function(x) keras3::op_cast(x, "float32")

# Adam is left out: it turns the rounding of a zero gradient into a whole step.
random_optimizers <- list(
  momentum = \() keras3::optimizer_sgd(0.01, momentum = 0.9),
  clipped = \() keras3::optimizer_sgd(0.1, global_clipnorm = 0.1),
  adagrad = \() keras3::optimizer_adagrad(0.02),
  accumulating = \() keras3::optimizer_sgd(0.02, gradient_accumulation_steps = 2)
)

# The targets are "one_hot" rows, or else a vector: a factor of "labels", or of "values", for
# which a Loss() or the model's own compute_loss() squeezes the predictions.
random_case <- function(seed) {
  pick <- function(choices, n = 1) choices[sample.int(length(choices), n)]
  withr::with_seed(seed, {
    targets <- pick(c("one_hot", "one_hot", "labels", "values"))
    weights <- pick(c("none", "none", "sample", if (targets != "values") "class"))
    source <- pick(c("arrays", "frame", "generator", "batch_source", "dataset", "sparse"))
    is_whole <- source %in% c("arrays", "frame", "sparse")
    from_python <- if (!source %in% c("frame", "sparse")) c("uint8", "bool", "float16", "float64")
    losses <- switch(
      targets,
      # Keras cannot weight a single value by rows.
      one_hot = names(c(random_losses, if (weights == "none") scalar_losses)),
      labels = "sparse",
      values = c("squeezing", "compute_loss")
    )
    metrics <- if (targets == "one_hot") names(random_metrics) else c("r_own_variable", "r_matrix")
    loss <- pick(losses)
    list(
      seed = seed,
      layers = pick(setdiff(names(random_layers), if (!is_whole) "static_rows"), pick(1:3)),
      is_built = loss == "compute_loss" || pick(c(TRUE, TRUE, FALSE)),
      shrinks = pick(c(TRUE, FALSE)),
      targets = targets,
      loss = loss,
      reduction = pick(c("sum_over_batch_size", "sum", "mean_with_sample_weight")),
      metrics = pick(metrics, 2),
      optimizer = pick(names(random_optimizers)),
      weights = weights,
      source = source,
      type = pick(c("double", "integer", "logical", from_python)),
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
  top <- if (case$targets == "values") {
    keras3::layer_dense(units = 1, activation = "tanh")
  } else {
    keras3::layer_dense(units = 3, activation = "softmax")
  }
  model <- if (case$loss == "compute_loss") {
    keras3::Model("Squeezing", compute_loss = function(x, y, y_pred, ...) {
      keras3::op_mean(squeezed_errors(y, y_pred))
    })(inputs, top(hidden))
  } else if (case$is_built) {
    keras3::keras_model(inputs, top(hidden))
  } else {
    keras3::keras_model_sequential(layers = list(keras3::keras_model(inputs, hidden), top))
  }
  keras3::compile(
    model,
    optimizer = random_optimizers[[case$optimizer]](),
    loss = random_loss(case),
    metrics = unname(lapply(random_metrics[case$metrics], \(make) make())),
    weighted_metrics = list(
      if (case$targets == "labels") "sparse_categorical_crossentropy" else "mse"
    )
  )
  model
}

squeezed_errors <- function(y, pred) (as_float(y) - keras3::op_reshape(pred, -1L))^2

random_loss <- function(case) {
  switch(
    case$loss,
    compute_loss = NULL,
    sparse = keras3::loss_sparse_categorical_crossentropy(reduction = case$reduction),
    squeezing = {
      new_loss <- keras3::Loss("Squeezing", call = \(y, pred) squeezed_errors(y, pred))
      new_loss(reduction = case$reduction)
    },
    c(random_losses, scalar_losses)[[case$loss]](case$reduction)
  )
}

# Halves the weights that exist when the fit begins.
shrinking_callback <- function() {
  new_callback <- keras3::Callback("Shrinking", on_train_begin = function(logs = NULL) {
    for (weight in self$model$trainable_weights) {
      weight$assign(weight * 0.5)
    }
  })
  new_callback()
}

# `x`, `y` and perhaps `sample_weight`, for some of the rows.
random_arrays <- function(case, rows = seq_len(case$rows)) {
  x <- round(2 * abs(numbers(case$rows, 4, from = case$seed)))[rows, , drop = FALSE]
  labels <- (rows * case$seed + rows %/% 2) %% 3
  y <- if (case$targets == "one_hot") diag(3)[1 + labels, , drop = FALSE] else array(labels)
  typed <- function(x) {
    is_of_r <- case$type %in% c("double", "integer", "logical")
    if (is_of_r) `storage.mode<-`(x, case$type) else reticulate::np_array(x, case$type)
  }
  c(
    list(
      x = typed(x),
      y = if (case$weights == "class" || case$targets == "labels") y else typed(y)
    ),
    if (case$weights == "sample") list(sample_weight = array(0.5 + rows %% 3))
  )
}

# As a user may hold such arrays. Validation data has its columns, and the levels that it has,
# in another order. fit() would misread that, and is given the plain arrays.
as_held <- function(case, arrays, is_validation = FALSE) {
  in_order <- if (is_validation) rev else identity
  if (case$source == "frame") {
    arrays$x <- in_order(as.data.frame(arrays$x))
  }
  if (case$targets == "labels" && case$source %in% c("arrays", "frame", "sparse")) {
    arrays$y <- factor(arrays$y, in_order(if (is_validation) sort(unique(arrays$y)) else 0:2))
  }
  arrays
}

# The arguments that give fit_distributed() the rows of random_arrays() from the case's source.
random_source <- function(case) {
  arrays <- as_held(case, random_arrays(case))
  rows <- split(seq_len(case$rows), (seq_len(case$rows) - 1) %/% case$batch_size)
  batches <- lapply(unname(rows), random_arrays, case = case)
  switch(
    case$source,
    arrays = ,
    frame = c(arrays, batch_size = case$batch_size),
    sparse = c(
      utils::modifyList(arrays, list(x = Matrix::Matrix(arrays$x + 0, sparse = TRUE))),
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
