sample_on("jax")

test_that("the defaults fit unscaled data, and predictions follow parsnip's rules", {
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

test_that("one fit gives the result of each shorter one", {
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

test_in_full("a fit keeps only the weights that it has room for, or is asked for", {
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

test_in_full("the user's own network gets the values that it names", {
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

test_in_full("the user's own network gets scaled data only where that is harmless", {
  use_keras()
  data <- data.frame(id = rep(0:9, 4), count = rep(c(1, 5), 20))
  is_scaled <- function(layers, loss = NULL, ...) {
    model <- function(inputs, outputs) {
      made <- layers(keras_input(inputs))
      if (is.null(loss)) made else compile(made, "adam", loss)
    }
    fit <- mlp_fit(count ~ id, data, epochs = 1, engine = list(model = model, ...))$fit
    c(fit$predictors$center, fit$outcomes$center) != 0
  }
  dense <- \(...) \(x) keras_model(x, layer_dense(layer_dense(x, 2), 1, ...))
  ids <- \(x) keras_model(x, layer_dense(layer_flatten(layer_embedding(x, 10, 2)), 1))
  offset <- \(x) keras_model(x, layer_dense(x, 1) + op_log(x + 1))
  expect_identical(is_scaled(dense()), c(TRUE, TRUE))
  expect_identical(is_scaled(dense(), "huber"), c(TRUE, FALSE))
  expect_identical(is_scaled(dense(activation = "sigmoid")), c(TRUE, FALSE))
  expect_identical(is_scaled(ids), c(FALSE, TRUE))
  expect_identical(is_scaled(offset), c(FALSE, FALSE))
  expect_identical(is_scaled(dense(), normalize = FALSE), c(FALSE, FALSE))
})

test_in_full("sigmoids give their own probabilities, in the network or in its loss", {
  use_keras()
  data <- data.frame(a = rep(c(-1, 1), each = 40), kind = gl(2, 1, 80))
  data$kind[1:80] <- rep(c(1, 2, 1, 2), c(36, 4, 4, 36))
  cases <- list(
    list("sigmoid", NULL),
    list("sigmoid", "binary_crossentropy"),
    list(NULL, loss_binary_crossentropy(from_logits = TRUE)),
    list(NULL, "mse")
  )
  for (case in cases) {
    model <- function(inputs, outputs) {
      made <- layer_dense(keras_model_sequential(inputs), outputs, case[[1]])
      if (is.null(case[[2]])) made else compile(made, "adam", case[[2]])
    }
    engine <- list(model = model, batch_size = 80)
    fit <- mlp_fit(kind ~ a, data, epochs = 120, learn_rate = 0.1, engine = engine)
    found <- predict(fit, data.frame(a = c(-1, 1)), type = "prob")$.pred_2
    expect_equal(found, c(0.1, 0.9), tolerance = 0.02)
  }
})

test_that("rounding is not scaled up, and small measurements are", {
  a <- c(numbers(50))
  for (noise in list((a + 0.3) - a, (a + 0.3) - a - 0.3, (1e6 * a + 0.3) - 1e6 * a)) {
    expect_true(is_constant_but_for_rounding(noise))
  }
  for (values in list(1e-15 * a, 0.3 + 1e-7 * a, 1e15 + 0:9, 1.7e9 + 0:9 / 10, c(0, 1e-10))) {
    expect_false(is_constant_but_for_rounding(values))
  }
})

test_that("a date and a time stand for each other, with a formula or without", {
  use_keras()
  days <- data.frame(when = as.Date("2020-01-01") + 1:40, y = 1:40 + 0)
  times <- transform(days, when = .POSIXct(unclass(when) * 86400, "UTC"))
  for (data in list(days, times)) {
    plain <- kerasfleet_mlp(data[1], data$y, epochs = 2, control = on_thread())
    for (fit in list(plain, mlp_fit(y ~ when, data, epochs = 2))) {
      expect_identical(predict(fit, days), predict(fit, times))
    }
  }
})

test_in_full("frequency weights are repeated rows, also for validation; class weights work", {
  use_keras()
  counts <- subset(as.data.frame(Titanic), Freq > 0)
  people <- counts[rep(seq_len(nrow(counts)), counts$Freq), ]
  probabilities <- function(data, engine, weights = NULL) {
    fit <- mlp_fit(Survived ~ Class + Sex, data, epochs = 3, engine = engine, weights = weights)
    predict(fit, counts, type = "prob")
  }
  expect_identical(
    probabilities(counts, list(stop_iter = 2), parsnip::frequency_weights(as.integer(counts$Freq))),
    probabilities(people, list(stop_iter = 2))
  )
  many <- mlp_data(counts[5], counts$Survived, as.integer(counts$Freq * 1e6), 0, NULL)
  expect_lt(length(many$training), 1.01 * most_repeated_rows)
  shares <- tapply(many$weights[many$training], many$training, sum) / length(many$training)
  expect_equal(as.vector(shares), counts$Freq / sum(counts$Freq))

  by_row <- parsnip::importance_weights(ifelse(people$Survived == "Yes", 4, 1))
  expected <- probabilities(people, list(), by_row)
  for (given in list(4, c(Yes = 4, No = 1))) {
    expect_equal(probabilities(people, list(class_weights = given)), expected)
  }
  expect_error(
    probabilities(people, list(class_weights = 1:3)),
    class = "kerasfleet_error_argument"
  )
})

test_that("a sparse matrix gives the fit of the dense one", {
  use_keras()
  x <- as.matrix(mtcars[c("vs", "am", "wt")])
  spec <- parsnip::mlp("regression", epochs = 2) |>
    parsnip::set_engine("kerasfleet", control = on_thread())
  found <- lapply(list(x, Matrix::Matrix(x, sparse = TRUE)), function(x) {
    fit <- withr::with_seed(1, parsnip::fit_xy(spec, x, mtcars$mpg))
    list(predict(fit, x), parsnip::multi_predict(fit, x, epochs = 1))
  })
  expect_identical(found[[2]], found[[1]])
})
