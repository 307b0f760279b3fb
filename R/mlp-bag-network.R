# The network of kerasfleet_bag(), and the settings that it tries.
#
# The settings differ only in weights, some of which are frozen. So all have one trace, and are
# compiled once. Each weight has a first axis for the members: it has one place in training, and
# the fit's own model has a place for each member that was picked.

# `pace` multiplies the learning rate of the dense layers, `noise` the deviation that dropout adds,
# and `depth` what the hidden layers give beside a linear model. `waves` is the spread of the first
# frequencies of the periodic features, or 0 to leave those out.
bag_settings <- data.frame(
  pace = c(1, 1, 0.3, 1),
  noise = c(0, 0.5, 1, 1),
  depth = c(1, 1, 1, 0.2),
  waves = c(0, 1.5, 0.5, 0)
)

bag_tuning <- list(
  waves_each = 4L,
  most_waved = 64,
  rate = 0.01,
  scale_pace = 4,
  activation = "silu",
  steps = 1500,
  rows = 1.2e5,
  decay = 0.1,
  beta_2 = 0.95,
  units = c(64L, 64L),
  skip = 0.3,
  batch = 128
)

# `shape` has the numbers of `inputs` and `outputs`, the `hidden_units`, and the columns that are
# `waved`, from 0. Returns the `input` and the `output`, which is by row, member and outcome.
bag_graph <- function(shape, members) {
  layers <- keras3::keras$layers
  ops <- keras3::keras$ops
  einsum <- function(x, name, equation, size, bias = NULL, trainable = TRUE) {
    layers$EinsumDense(
      equation,
      output_shape = do.call(reticulate::tuple, as.list(as.integer(c(members, size)))),
      bias_axes = bias,
      kernel_initializer = "zeros",
      trainable = trainable,
      name = name,
      dtype = "float32"
    )(x)
  }
  size_of <- \(x) x$shape[[3]]
  gain <- \(x, name) einsum(x, name, "ami,m->ami", size_of(x), trainable = FALSE)
  dense <- \(x, name, size) gain(einsum(x, name, "ami,mio->amo", size, "mo"), paste0(name, "_gain"))

  input <- layers$Input(list(shape$inputs), dtype = "float32")
  # Values beyond three deviations are clipped smoothly.
  x <- ops$clip(input, -1e6, 1e6)
  x <- ops$multiply(x, ops$rsqrt(ops$add(ops$square(ops$divide(x, 3)), 1)))
  x <- ops$`repeat`(ops$expand_dims(x, 1L), as.integer(members), axis = 1L)
  hidden <- ops$multiply(einsum(x, "scale", "ami,mi->ami", shape$inputs), bag_tuning$scale_pace)
  linear <- dense(hidden, "linear", shape$outputs)
  if (count <- length(shape$waved)) {
    waved <- ops$take(x, as.list(shape$waved), axis = 2L)
    waves <- einsum(waved, "waves", "ami,mik->amik", c(count, bag_tuning$waves_each), "mik")
    waves <- ops$reshape(
      ops$sin(waves),
      as.list(as.integer(c(-1, members, count * bag_tuning$waves_each)))
    )
    hidden <- ops$concatenate(list(hidden, gain(waves, "waves_gain")), axis = 2L)
  }
  for (i in seq_along(shape$hidden_units)) {
    hidden <- dense(hidden, paste0("hidden_", i), shape$hidden_units[[i]])
    hidden <- layers$Activation(bag_tuning$activation, dtype = "float32")(hidden)
    noise <- ops$subtract(layers$Dropout(0.5, dtype = "float32")(hidden), hidden)
    hidden <- ops$add(hidden, gain(noise, paste0("noise_", i)))
  }
  list(input = input, output = ops$add(dense(hidden, "last", shape$outputs), linear))
}

# One member, compiled. `prior` is its first output. R draws the weights, since JAX would compile its
# generator for each shape.
bag_member <- function(shape, setting, prior, penalty, steps) {
  keras <- keras3::keras
  graph <- bag_graph(shape, 1)
  model <- keras$Model(graph$input, keras$ops$squeeze(graph$output, 1L))
  for (layer in Filter(\(layer) length(layer$weights), model$layers)) {
    size <- unlist(layer$kernel$shape)
    values <- switch(
      sub("_[0-9]+", "", layer$name),
      scale = list(1 / bag_tuning$scale_pace),
      linear = list(0, prior / bag_tuning$skip),
      linear_gain = list(bag_tuning$skip),
      waves = list(stats::rnorm(prod(size), sd = setting$waves), stats::runif(prod(size), -pi, pi)),
      waves_gain = list(0.5 * (setting$waves > 0)),
      hidden = list(stats::rnorm(prod(size), sd = size[[2]]^-0.5 / setting$pace), 0),
      hidden_gain = list(setting$pace),
      noise = list(setting$noise),
      last = list(0, 0),
      last_gain = list(setting$pace * setting$depth)
    )
    layer$set_weights(Map(\(its, weight) array(its, unlist(weight$shape)), values, layer$weights))
  }
  warm <- ceiling(steps / 20)
  rate <- keras$optimizers$schedules$CosineDecay(
    bag_tuning$rate / 10,
    max(steps - warm, 1),
    warmup_target = bag_tuning$rate,
    warmup_steps = warm
  )
  model$compile(
    optimizer = keras$optimizers$AdamW(rate, weight_decay = penalty, beta_2 = bag_tuning$beta_2),
    loss = if (shape$has_classes) {
      keras$losses$CategoricalCrossentropy(from_logits = TRUE)
    } else {
      "mse"
    },
    auto_scale_loss = FALSE
  )
  model
}

# One model of all the `members`, from fit_together(), whose output is their mean by `shares`. For
# classes it is that of their probabilities, with the `calibration` of calibrated().
bag_model <- function(shape, members, shares, calibration) {
  ops <- keras3::keras$ops
  graph <- bag_graph(shape, length(members))
  each <- if (shape$has_classes) ops$softmax(graph$output) else graph$output
  mean <- keras3::keras$layers$EinsumDense(
    "amo,m->ao",
    output_shape = shape$outputs,
    kernel_initializer = "zeros",
    name = "shares",
    dtype = "float32"
  )
  output <- mean(each)
  if (shape$has_classes) {
    output <- ops$softmax(ops$multiply(ops$log(ops$add(output, 1e-30)), calibration$power))
    floor <- calibration$floor
    output <- ops$add(ops$multiply(output, 1 - floor), floor / shape$outputs)
  }
  model <- keras3::keras$Model(graph$input, output)
  mean$set_weights(list(as.array(shares)))
  # Keras orders the weights by the layers' distance from the output, which is the same in both.
  weights <- utils::head(model$weights, -1)
  sizes <- vapply(weights, \(weight) prod(unlist(weight$shape)[-1]), 0)
  values <- vapply(
    members,
    \(its) readBin(its$weights, 0, sum(sizes), size = 4),
    numeric(sum(sizes))
  )
  places <- split(seq_len(sum(sizes)), rep(seq_along(sizes), sizes))
  for (i in seq_along(weights)) {
    stacked <- as.array(c(values[places[[i]], ]))
    weights[[i]]$assign(reticulate::array_reshape(stacked, unlist(weights[[i]]$shape)))
  }
  model
}
