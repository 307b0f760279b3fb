sample_on("jax")

test_guarantee("the defaults fit unscaled data, and predictions follow parsnip's rules", {
  use_keras()
  is_new <- seq_len(nrow(quakes)) %% 4 == 0
  fit <- mlp_fit(mag ~ ., quakes[!is_new, ], epochs = 30)
  error <- \(found) sqrt(mean((found - quakes$mag[is_new])^2))
  line <- error(predict(lm(mag ~ ., quakes[!is_new, ]), quakes[is_new, ]))
  expect_lt(error(predict(fit, quakes[is_new, ])$.pred), 1.05 * line)

  flowers <- iris
  flowers$Species <- ordered(iris$Species, c("virginica", "none", "setosa", "versicolor"))
  fit <- mlp_fit(Species ~ ., flowers, hidden_units = c(16, 8), dropout = 0.1, epochs = 50)
  flowers[2, 1] <- NA
  before <- length(children_of())
  found <- parsnip::augment(fit, flowers[5:1])
  expect_length(children_of(), before)
  expect_named(found[1:5], paste0(".pred_", c("class", levels(flowers$Species))))
  expect_identical(found$.pred_class[0], flowers$Species[0])
  expect_gt(mean(found$.pred_class == flowers$Species, na.rm = TRUE), 0.9)
  expect_equal(rowSums(found[2:5]), replace(rep(1, 150), 2, NA))
  expect_identical(which(is.na(found$.pred_class)), 2L)
  expect_identical(dim(predict(fit, flowers[0, ], type = "prob")), c(0L, 4L))
  expect_output(print(fit), "4 predictors, 4 classes.*hidden_units: 16, 8")
  expect_s3_class(ggplot2::autoplot(fit), "ggplot")
  expect_identical(extract_keras_model(fit)$count_params(), 252L)
})

test_that("several outcomes keep their names and units, and columns go by name", {
  use_keras()
  x <- data.frame(day = as.Date("2020-01-01") + 0:99, is_odd = 1:100 %% 2 == 1, same = 7)
  y <- data.frame(large = 1e6 + 1e3 * (1:100), small = 1e-3 * x$is_odd)
  spec <- parsnip::set_engine(parsnip::mlp("regression"), "kerasfleet", control = on_thread())
  fit <- withr::with_seed(1, parsnip::fit_xy(spec, x, y))
  found <- predict(fit, cbind(other = "a", x[3:1]))
  expect_named(found, c(".pred_large", ".pred_small"))
  expect_lt(max(abs(found - y) / rep(sapply(y, sd), each = 100)), 0.25)
  expect_identical(at_epoch(parsnip::multi_predict(fit, x), 100), found)
  expect_error(predict(fit$fit, x[-1]), "lacks the predictor day", class = "kerasfleet_error")
})

test_that("case weights count by their ratios, and a row of no weight is as if absent", {
  use_keras()
  data <- data.frame(x = rep(1:20, 4), y = rep(c(0, 10), each = 40))
  weighted <- function(weights, data) {
    weights <- parsnip::importance_weights(weights)
    predict(mlp_fit(y ~ x, data, epochs = 60, learn_rate = 0.01, weights = weights), data[1:20, ])
  }
  weights <- rep(c(1, 9), each = 40)
  found <- weighted(weights, data)
  expect_equal(mean(found$.pred), 9, tolerance = 0.05)
  expect_equal(weighted(c(1000 * weights, 0), rbind(data, c(1e9, 1e9))), found, tolerance = 1e-5)
})

test_guarantee("one fit gives the result of each shorter one", {
  use_keras()
  for (engine in sampled(list(list(), list(stop_iter = 2, validation = 0.2)), 2)) {
    fit_for <- function(epochs, seed = 1) {
      mlp_fit(
        mpg ~ .,
        mtcars,
        epochs = !!epochs,
        dropout = 0.2,
        learn_rate = 0.1,
        engine = c(engine, batch_size = 10),
        seed = seed
      )
    }
    longest <- fit_for(30)
    source <- longest$fit$shorter$source
    expect_identical(length(source) < 30, length(engine) > 0)
    tried <- unique(c(1, which(source != seq_along(source))[1], 29))
    all <- parsnip::multi_predict(longest, mtcars, epochs = stats::na.omit(tried))
    for (epochs in stats::na.omit(tried)) {
      expect_identical(at_epoch(all, epochs), predict(fit_for(epochs), mtcars))
    }
  }
  expect_false(identical(predict(fit_for(30, seed = 2), mtcars), predict(longest, mtcars)))
})

test_that("a fit keeps only the weights that it has room for, or is asked for", {
  use_keras()
  fit <- mlp_fit(mpg ~ ., mtcars, hidden_units = c(1000, 1000), epochs = 12)
  expect_named(fit$fit$shorter$weights, c("3", "6", "9"))
  refused <- function(fit, epochs, text) {
    expect_error(
      parsnip::multi_predict(fit, mtcars, epochs = epochs),
      text,
      class = "kerasfleet_error"
    )
  }
  refused(fit, 4, "but for 3, 6, 9, and 12.*keep_epochs")
  refused(fit, 13, "at most")
  expect_length(
    mlp_fit(
      mpg ~ .,
      mtcars,
      epochs = 3,
      engine = list(keep_epochs = integer())
    )$fit$shorter$weights,
    0
  )

  halving <- Callback("Halving", on_train_end = function(logs) {
    self$model$set_weights(lapply(self$model$get_weights(), `/`, 2))
  })
  refused(
    mlp_fit(mpg ~ ., mtcars, epochs = 3, engine = list(callbacks = halving())),
    2,
    "a callback"
  )
})

test_that("the user's own network gets the values that it names", {
  use_keras()
  seen <- NULL
  logits <- function(inputs, outputs, hidden_units, depth, dropout = 0.25) {
    seen <<- list(inputs, outputs, hidden_units, depth, dropout)
    keras_model_sequential() |> layer_dense(hidden_units, "relu") |> layer_dense(outputs)
  }
  compiled <- function(inputs, outputs) {
    model <- keras_model_sequential(inputs) |> layer_dense(outputs, "softmax")
    compile(model, optimizer_sgd(1e-9), "sparse_categorical_crossentropy", metrics = "accuracy")
  }
  fits <- list(
    mlp_fit(
      Species ~ .,
      iris,
      hidden_units = 64,
      epochs = 30,
      engine = list(model = logits, depth = 2)
    ),
    mlp_fit(Species ~ ., iris, learn_rate = 0.5, epochs = 30, engine = list(model = compiled))
  )
  expect_identical(seen, list(4L, 3L, 64L, 2, 0.25))
  for (fit in fits) {
    found <- parsnip::augment(fit, iris)
    expect_gt(mean(found$.pred_class == iris$Species), 0.85)
    expect_equal(rowSums(found[2:4]), rep(1, 150))
  }
  expect_length(fit$fit$history$metrics$accuracy, 30)
})

test_that("bad input is refused in parsnip's words", {
  use_keras()
  refused <- function(text, ..., data = mtcars, kind = "argument") {
    expect_error(mlp_fit(mpg ~ ., data, ...), text, class = paste0("kerasfleet_error_", kind))
  }
  refused("`hidden_units` must be whole", hidden_units = c(4, 0))
  refused("`epochs` must be a whole", epochs = 2.5)
  refused("`learn_rate`", learn_rate = 0)
  refused("`dropout`", dropout = 1)
  refused('`activation`.*"relu"', activation = "rellu")
  refused("`activation` must have one name", activation = c("relu", "tanh"))
  refused("Did you mean `stop_iter`", engine = list(stop_itr = 3))
  refused("`validation` leaves none", engine = list(validation = 0.99))
  refused("predictor hp is missing or infinite in row 3", data = within(mtcars, hp[3] <- Inf))
  refused("`case_weights`", weights = parsnip::importance_weights(rep(0, 32)))
  one <- \(inputs, outputs) keras_model_sequential(inputs) |> layer_dense(2)
  refused("`penalty` would have no effect", penalty = 0.1, engine = list(model = one))
  refused("must have 1 output", engine = list(model = one), kind = "model")
  refused("must return a Keras model", engine = list(model = \(a, b) a), kind = "model")
  expect_error(kerasfleet_mlp(iris[-1], iris[[1]]), "Species must be numeric.*step_dummy")
})

test_that("neither a fit that diverged nor an interrupted one is taken for finished", {
  use_keras()
  ways <- list(
    list(),
    list(callbacks = callback_terminate_on_nan()),
    list(control = on_thread(on_nan = "continue"))
  )
  for (engine in ways) {
    reticulate::py_capture_output(expect_error(
      suppressMessages(mlp_fit(mpg ~ ., mtcars, learn_rate = 1e30, epochs = 5, engine = engine)),
      "diverged in epoch.*`learn_rate`",
      class = "kerasfleet_error_divergence"
    ))
  }
  engine <- list(
    callbacks = callback_lambda(on_epoch_end = \(...) tools::pskill(Sys.getpid(), tools::SIGINT)),
    control = on_thread(on_interrupt = "return")
  )
  found <- tryCatch(suppressMessages(mlp_fit(mpg ~ ., mtcars, engine = engine)), interrupt = class)
  expect_true("interrupt" %in% found)
})
