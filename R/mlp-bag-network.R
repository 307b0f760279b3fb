# The network of kerasfleet_bag(), and the settings that it tries. `bench/tables.R` has the tables
# on which they were chosen.
#
# The settings differ only in weights, some of which are frozen. So all have one trace, and are
# compiled once. Each weight has a first axis for the members: it has one place in training, and
# the fit's own model has a place for each member.

# Each of these is a frozen factor, or *gain*, on some layers' outputs. `pace` is on the dense
# layers, where under Adam it acts as a factor on the learning rate. `depth` is on what they give
# beside a linear model, `noise` on what dropout changes, and `components` on the principal
# components. `waves` is the spread of the first frequencies of the periodic features.
bag_settings <- data.frame(
  pace = c(1.5, 0.4, 1.5, 0.7),
  depth = c(1, 0.2, 0.5, 0.5),
  noise = c(0.4, 1, 0.8, 0.1),
  components = c(0.3, 0, 0, 1),
  waves = c(0.5, 0.5, 2, 0.7)
)

bag_rate <- 0.01
scale_pace <- 4 # Each input has a scale of its own, which learns so much faster.
linear_pace <- 0.3
waves_each <- 4L
most_waved <- 64 # With more numeric columns, periodic features cost much and give little.
most_components <- 16

# What the network needs to know of the scaled `data`: the numbers of `inputs` and `outputs`, the
# columns that are `waved`, from 0, and the `rotation` and the `shift` that give the principal
# components a variance of 1. Those let it learn small differences between columns that are alike.
bag_shape <- function(data, hidden_units) {
  rows <- data$training[unique(round(seq(1, length(data$training), length.out = 2000)))]
  x <- data$x[rows, , drop = FALSE]
  x <- x / sqrt(1 + (x / 3)^2)
  is_numeric <- apply(x, 2, \(column) length(unique(column)) > 2)
  found <- stats::prcomp(x, rank. = most_components, tol = 1e-4)
  deviations <- sqrt(found$sdev[seq_len(ncol(found$rotation))]^2 + 1e-5 * found$sdev[[1]]^2)
  rotation <- unname(found$rotation) / rep(deviations, each = ncol(x))
  list(
    inputs = ncol(x),
    outputs = ncol(data$y),
    has_classes = !is.null(data$levels),
    hidden_units = hidden_units,
    waved = if (sum(is_numeric) <= most_waved) which(is_numeric) - 1L,
    rotation = rotation,
    shift = -c(found$center %*% rotation)
  )
}

# Returns the `input`, and the `output`, which is by row, member and outcome.
bag_graph <- function(shape, members) {
  layers <- keras3::keras$layers
  ops <- keras3::keras$ops
  sizes <- \(...) do.call(reticulate::tuple, as.list(as.integer(c(...))))
  einsum <- function(x, name, equation, size, bias = NULL, trainable = TRUE) {
    layers$EinsumDense(
      equation,
      output_shape = sizes(members, size),
      bias_axes = bias,
      kernel_initializer = "zeros",
      trainable = trainable,
      name = name,
      dtype = "float32"
    )(x)
  }
  gain <- \(x, name) einsum(x, paste0(name, "_gain"), "ami,m->ami", x$shape[[3]], trainable = FALSE)
  dense <- \(x, name, size, ...) einsum(x, name, "ami,mio->amo", size, "mo", ...)
  # Values beyond three deviations are clipped smoothly.
  clipped <- \(x) ops$multiply(x, ops$rsqrt(ops$add(ops$square(ops$divide(x, 3)), 1)))

  input <- layers$Input(list(shape$inputs), dtype = "float32")
  x <- ops$expand_dims(clipped(ops$clip(input, -1e6, 1e6)), 1L)
  x <- ops$`repeat`(x, as.integer(members), axis = 1L)
  hidden <- ops$multiply(einsum(x, "scale", "ami,mi->ami", shape$inputs), scale_pace)
  if (length(shape$shift)) {
    components <- clipped(dense(x, "components", length(shape$shift), trainable = FALSE))
    hidden <- ops$concatenate(list(hidden, gain(components, "components")), axis = 2L)
  }
  linear <- ops$multiply(dense(hidden, "linear", shape$outputs), linear_pace)
  if (count <- length(shape$waved)) {
    waved <- ops$take(x, as.list(shape$waved), axis = 2L)
    waves <- ops$sin(einsum(waved, "waves", "ami,mik->amik", c(count, waves_each), "mik"))
    waves <- ops$reshape(ops$multiply(waves, 0.5), sizes(-1, members, count * waves_each))
    hidden <- ops$concatenate(list(hidden, waves), axis = 2L)
  }
  for (i in seq_along(shape$hidden_units)) {
    name <- paste0("hidden_", i)
    hidden <- ops$silu(gain(dense(hidden, name, shape$hidden_units[[i]]), name))
    # All rows of a batch share one mask. To draw one for each would take longer than the step.
    dropout <- layers$Dropout(0.5, sizes(1, members, shape$hidden_units[[i]]), dtype = "float32")
    hidden <- ops$add(hidden, gain(ops$subtract(dropout(hidden), hidden), paste0("noise_", i)))
  }
  list(input = input, output = ops$add(gain(dense(hidden, "last", shape$outputs), "last"), linear))
}

# One member, compiled for so many `steps`. `prior` is its first output. R draws the weights, since
# JAX would compile its generator for each shape.
bag_member <- function(shape, setting, prior, penalty, steps) {
  keras <- keras3::keras
  graph <- bag_graph(shape, 1)
  model <- keras$Model(graph$input, keras$ops$squeeze(graph$output, 1L))
  for (layer in Filter(\(layer) length(layer$weights), model$layers)) {
    size <- dim_of(layer$kernel)
    spread <- if (layer$name == "hidden_1") 0.3 else 1
    values <- switch(
      sub("_[0-9]+", "", layer$name),
      scale = list(1 / scale_pace),
      components = list(shape$rotation, shape$shift),
      components_gain = list(setting$components),
      linear = list(0, prior / linear_pace),
      waves = list(stats::rnorm(prod(size), sd = setting$waves), stats::runif(prod(size), -pi, pi)),
      hidden = list(stats::rnorm(prod(size), sd = spread / sqrt(size[[2]]) / setting$pace), 0),
      hidden_gain = list(setting$pace),
      noise_gain = list(setting$noise),
      last = list(0, 0),
      last_gain = list(setting$pace * setting$depth)
    )
    layer$set_weights(Map(\(its, weight) array(its, dim_of(weight)), values, layer$weights))
  }
  warm <- ceiling(steps / 20)
  schedule <- keras$optimizers$schedules$CosineDecay
  rate <- schedule(
    bag_rate / 10,
    max(steps - warm, 1),
    warmup_target = bag_rate,
    warmup_steps = warm
  )
  optimizer <- keras$optimizers$AdamW(rate, weight_decay = penalty, beta_2 = 0.95)
  spared <- Filter(\(its) grepl("^waves/|^(linear|last)/bias", its$path), model$trainable_weights)
  optimizer$exclude_from_weight_decay(var_list = spared)
  loss <- if (shape$has_classes) keras$losses$CategoricalCrossentropy(from_logits = TRUE) else "mse"
  model$compile(optimizer = optimizer, loss = loss, auto_scale_loss = FALSE)
  model
}

# One model of all the `members`, from fit_together(), whose output is their mean by `shares`. For
# classes it is that of their probabilities, with the `calibration` of calibrated().
bag_model <- function(shape, members, shares, calibration) {
  ops <- keras3::keras$ops
  graph <- bag_graph(shape, length(members))
  # Keras orders the weights by the layers' distance from the output, as it did for one member.
  weights <- keras3::keras$Model(graph$input, graph$output)$weights
  sizes <- vapply(weights, \(weight) prod(dim_of(weight)[-1]), 0)
  read <- \(member) readBin(member$weights, "double", sum(sizes), size = 4)
  values <- vapply(members, read, numeric(sum(sizes)))
  places <- split(seq_len(sum(sizes)), rep(seq_along(sizes), sizes))
  for (i in seq_along(weights)) {
    stacked <- as.array(c(values[places[[i]], ]))
    weights[[i]]$assign(reticulate::array_reshape(stacked, dim_of(weights[[i]])))
  }
  mean <- keras3::keras$layers$EinsumDense(
    "amo,m->ao",
    output_shape = shape$outputs,
    kernel_initializer = "zeros",
    name = "shares",
    dtype = "float32"
  )
  output <- mean(if (shape$has_classes) ops$softmax(graph$output) else graph$output)
  mean$set_weights(list(as.array(shares)))
  if (shape$has_classes) {
    output <- ops$softmax(ops$multiply(ops$log(ops$add(output, 1e-30)), calibration$power))
    output <- ops$add(
      ops$multiply(output, 1 - calibration$floor),
      calibration$floor / shape$outputs
    )
  }
  keras3::keras$Model(graph$input, output)
}

# On TensorFlow, a weight's shape is an object of its own.
dim_of <- function(weight) unlist(reticulate::import_builtins()$list(weight$shape))
