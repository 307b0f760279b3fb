sample_on("tensorflow")

# Small versions of what users build, each on two replicas against fit() on one device.
expect_trains_like_fit <- function(
  build,
  ...,
  devices = 2,
  train = \(fitter, model) fitter(model, ...)
) {
  runs <- lapply(list(\(...) fit_here(..., devices = devices), fit), function(fitter) {
    set_random_seed(1)
    model <- build()
    start <- flat_weights(model)
    history <- train(\(...) fitter(..., shuffle = FALSE, epochs = 2), model)
    expect_gt(max(abs(flat_weights(model) - start)), 1e-3)
    list(model = model, metrics = history$metrics)
  })
  expect_same_weights(runs[[1]]$model, runs[[2]]$model)
  expect_equal(runs[[1]]$metrics, runs[[2]]$metrics, tolerance = 1e-5)
}

compiled <- function(model, ...) {
  compile(model, optimizer = optimizer_sgd(0.05, momentum = 0.5), ...)
  model
}

test_that("a transformer of R layers classifies text", {
  use_keras()
  texts <- c(
    "a fine film",
    "dull and far too long",
    "fine",
    "a dull plot",
    "long but fine",
    "too dull",
    "film"
  )
  layer_positions <- Layer(
    "Positions",
    initialize = function() {
      super$initialize()
      self$tokens <- layer_embedding(input_dim = 20, output_dim = 8)
      self$places <- layer_embedding(input_dim = 6, output_dim = 8)
    },
    call = function(ids) self$tokens(ids) + self$places(op_arange(0, 5, dtype = "int32")),
    compute_mask = function(ids, mask = NULL) op_not_equal(ids, 0L)
  )
  layer_encoder <- Layer(
    "Encoder",
    initialize = function() {
      super$initialize()
      self$supports_masking <- TRUE
      self$attention <- layer_multi_head_attention(num_heads = 2, key_dim = 4)
      self$dense <- layer_dense(units = 8, activation = "gelu")
      self$norm <- layer_layer_normalization()
    },
    call = function(x) self$norm(x + self$dense(x + self$attention(x, x)))
  )
  vectorise <- layer_text_vectorization(output_sequence_length = 6)
  adapt(vectorise, texts)
  build <- function() {
    input <- if (on_jax()) keras_input(6, dtype = "int32") else keras_input(1, dtype = "string")
    output <- (if (on_jax()) input else vectorise(input)) |>
      layer_positions() |>
      layer_encoder() |>
      layer_global_average_pooling_1d() |>
      layer_dense(1, activation = "sigmoid")
    compiled(keras_model(input, output), loss = "binary_crossentropy", metrics = "accuracy")
  }
  dataset <- tfdatasets::tensor_slices_dataset(list(matrix(texts), matrix(c(1, 0, 1, 0, 1, 0, 1))))
  dataset <- tfdatasets::dataset_batch(dataset, 3)
  if (on_jax()) {
    dataset <- tfdatasets::dataset_map(dataset, \(x, y) tuple(vectorise(x), y))
  }
  expect_trains_like_fit(build, dataset)
})

test_that("a VAE trains by its R train_step", {
  use_keras()
  vae <- function(noise) {
    model <- Model(
      "VAE",
      initialize = function() {
        super$initialize()
        self$encoder <- keras_model_sequential(4) |> layer_dense(4)
        self$decoder <- keras_model_sequential(2) |> layer_dense(4)
        self$seeds <- random_seed_generator(1)
        self$tracker <- metric_mean(name = "loss")
        self$noise <- 0
        self$built <- TRUE
      },
      call = function(x) x,
      train_step = as_step(function(model, data) {
        loss <- descend(model, function() {
          code <- op_split(model$encoder(data), 2L, axis = 2)
          mean <- code[[1]]
          log_var <- code[[2]]
          draw <- random_normal(op_shape(mean), seed = model$seeds) * model$noise
          error <- op_square(data - model$decoder(mean + op_exp(log_var / 2) * draw))
          divergence <- (op_square(mean) + op_exp(log_var) - log_var - 1) / 2
          op_mean(op_sum(error, axis = 2) + op_sum(divergence, axis = 2))
        })
        model$tracker$update_state(loss)
        list(loss = model$tracker$result())
      })
    )()
    model$noise <- noise
    compiled(model)
  }

  expect_trains_like_fit(\() vae(noise = 0), numbers(45, 4), batch_size = 7)
  history <- expect_no_warning(fit_here(vae(noise = 1), numbers(200, 4), epochs = 5))
  expect_lt(history$metrics$loss[[5]], history$metrics$loss[[1]])
})

test_on_tensorflow("a GAN trains with two optimizers", {
  use_keras()
  gan <- Model(
    "GAN",
    initialize = function() {
      super$initialize()
      self$forger <- keras_model_sequential(2) |> layer_dense(4, activation = "tanh")
      self$critic <- keras_model_sequential(4) |> layer_dense(1)
      self$built <- TRUE
    },
    compile = function(forger_optimizer, critic_optimizer) {
      super$compile()
      self$forger_optimizer <- forger_optimizer
      self$critic_optimizer <- critic_optimizer
    },
    train_step = function(data) {
      improve <- function(part, optimizer, objective) {
        with(tf_module()$GradientTape() %as% tape, loss <- op_mean(objective()))
        optimizer$apply(tape$gradient(loss, part$trainable_weights), part$trainable_weights)
        loss
      }
      verdict <- function() self$critic(self$forger(data[[2]]))
      list(
        critic = improve(self$critic, self$critic_optimizer, function() {
          op_softplus(verdict()) + op_softplus(-self$critic(data[[1]]))
        }),
        forger = improve(self$forger, self$forger_optimizer, \() op_softplus(-verdict()))
      )
    }
  )
  build <- function() {
    model <- gan()
    model$compile(optimizer_adam(0.01), optimizer_rmsprop(0.01))
    model
  }
  expect_trains_like_fit(build, numbers(45, 4), numbers(45, 2, from = 9), batch_size = 11)
})

test_that("a siamese network trains with an R loss", {
  use_keras()
  build <- function() {
    tower <- keras_model_sequential(4) |> layer_dense(3, activation = "tanh")
    inputs <- list(keras_input(4), keras_input(4))
    distance <- layer_lambda(
      lapply(inputs, tower),
      \(pair) op_sqrt(op_sum(op_square(pair[[1]] - pair[[2]]), axis = 2, keepdims = TRUE) + 1e-6)
    )
    contrastive <- \(same, distance) {
      op_mean(same * distance^2 + (1 - same) * op_relu(1 - distance)^2)
    }
    compiled(keras_model(inputs, distance), loss = contrastive)
  }
  pairs <- list(numbers(21, 4), numbers(21, 4, from = 99))
  expect_trains_like_fit(build, pairs, matrix(1:21 %% 2), batch_size = 5)
})

test_that("layers can be unfrozen between two fits", {
  use_keras()
  build <- function() {
    base <- keras_model_sequential(4) |> layer_dense(5, activation = "tanh")
    freeze_weights(base)
    compiled(keras_model_sequential(4) |> base() |> layer_dense(1), loss = "mse")
  }
  expect_trains_like_fit(build, train = function(fitter, model) {
    frozen <- get_weights(model)[[1]]
    fitter(model, numbers(45, 4), numbers(45, 1))
    expect_identical(get_weights(model)[[1]], frozen)
    unfreeze_weights(model$layers[[1]])
    history <- fitter(compiled(model, loss = "mse"), numbers(45, 4), numbers(45, 1))
    expect_false(identical(get_weights(model)[[1]], frozen))
    history
  })
})

test_that("an LSTM trains on timeseries_dataset_from_array()", {
  use_keras()
  series <- numbers(60, 2)
  windows <- timeseries_dataset_from_array(series[1:59, ], series[7:60, 1], 6, batch_size = 13)
  build <- \() {
    compiled(keras_model_sequential(c(6, 2)) |> layer_lstm(4) |> layer_dense(1), loss = "mse")
  }
  expect_trains_like_fit(build, windows, validation_data = windows)
})

test_that("a stateful RNN trains on one device", {
  use_keras()
  build <- function() {
    input <- keras_input(batch_shape = c(4, 3, 2))
    compiled(
      keras_model(input, layer_lstm(input, 4, stateful = TRUE) |> layer_dense(1)),
      loss = "mse"
    )
  }
  expect_trains_like_fit(build, numbers(20, 3, 2), numbers(20, 1), batch_size = 4, devices = 1)
})
