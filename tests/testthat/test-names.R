only_on("tensorflow")

use_keras()

x <- `colnames<-`(numbers(12, 4), c("age", "dose", "size", "cost"))
y <- drop(numbers(12, 1, from = 7))
kinds <- factor(rep(c("ash", "elm", "oak"), 4))
shuffled <- x[, c(3, 1, 4, 2)]

predict_here <- function(model, x, ...) {
  predict_distributed(model, x, ..., devices = 1, control = on_thread())
}

evaluate_here <- function(model, ...) {
  evaluate_distributed(model, ..., devices = 1, control = on_thread())
}

classifier <- function() {
  set_random_seed(1)
  model <- keras_model_sequential(4) |> layer_dense(3, activation = "softmax")
  compile(model, "sgd", "sparse_categorical_crossentropy")
}

test_that("later calls match columns by name, however they are held", {
  model <- small_model()
  fit_here(model, as.data.frame(x), y, devices = 1)
  expected <- predict(model, unname(x), verbose = 0)
  holdings <- list(
    shuffled,
    tibble::as_tibble(shuffled),
    `colnames<-`(shuffled, toupper(colnames(shuffled))),
    Matrix::Matrix(shuffled, sparse = TRUE),
    replaying(list(x[1:5, ], x[6:10, ], x[11, ], shuffled[12, ]))
  )
  for (data in holdings) {
    expect_message(predicted <- predict_here(model, data), class = "kerasfleet_message_names")
    expect_equal(predicted, expected, tolerance = 1e-5)
  }
  for (data in list(x, unname(x))) {
    expect_no_message(expect_equal(predict_here(model, data), expected, tolerance = 1e-5))
  }
  for (wider in list(data.frame(id = "a", x), Matrix::Matrix(cbind(id = 1, x), sparse = TRUE))) {
    expect_warning(predicted <- predict_here(model, wider), "`x\\$id`")
    expect_equal(predicted, expected, tolerance = 1e-5)
  }
  class <- "kerasfleet_error_batch"
  expect_error(predict_here(model, x[, -2]), "no column `dose`", class = class)
  expect_error(predict_here(model, cbind(x[, -2], does = 1)), "no column `dose`", class = class)
  expect_error(predict_here(model, cbind(x, age = 1)), "more than one column `age`", class = class)
})

test_that("a generator's batches, and the validation data, follow its first batch", {
  reference <- small_model()
  batches <- rep(list(list(unname(x), y)), 40)
  expected <- fit_here(reference, replaying(batches), validation_data = list(unname(x), y))
  batches <- rep(list(list(x, y), list(shuffled, y)), c(30, 10))
  sources <- list(replaying(batches), batch_source(\(i, epoch) batches[[i]], 40, workers = 1))
  for (source in sources) {
    model <- small_model()
    said <- capture_messages(
      history <- fit_here(model, source, validation_data = list(shuffled, y))
    )
    expect_length(grep("columns of `x` are put in the order", said), 2)
    expect_equal(history$metrics, expected$metrics)
    expect_same_weights(model, reference)
  }
})

test_that("a factor is numbered by the levels that the model was first fitted on", {
  model <- classifier()
  fit_here(model, x, kinds, devices = 1)
  rows <- kinds != "ash"
  expected <- evaluate(model, x[rows, ], as.integer(kinds[rows]) - 1L, verbose = 0)
  holdings <- list(
    list(x[rows, ], droplevels(kinds[rows])),
    list(x[rows, ], factor(kinds[rows], c("yew", "oak", "elm"))),
    list(x[rows, ], data.frame(kind = droplevels(kinds[rows]))),
    list(replaying(list(list(x[rows, ], droplevels(kinds[rows])))))
  )
  for (data in holdings) {
    expect_message(logs <- rlang::exec(evaluate_here, model, !!!data), "levels of `y`")
    expect_equal(logs, expected, tolerance = 1e-5)
  }
  for (same in list(kinds[rows], as.character(kinds[rows]))) {
    expect_no_message(expect_equal(
      evaluate_here(model, x[rows, ], same),
      expected,
      tolerance = 1e-5
    ))
  }
  class <- "kerasfleet_error_batch"
  yews <- factor(rep(c("elm", "yew"), 6))
  expect_error(evaluate_here(model, x, yews), 'new level "yew"', class = class)
  expect_error(
    evaluate_here(model, x, replace(rev(kinds), 2, NA)),
    "`y\\[2\\]` is NA",
    class = class
  )
})

test_that("the levels of a factor among the inputs are matched too", {
  shop <- keras_input(1, name = "shop", dtype = "int32")
  size <- keras_input(1, name = "size")
  joined <- layer_concatenate(list(size, shop |> layer_embedding(3, 2) |> layer_flatten()))
  model <- keras_model(list(shop = shop, size = size), layer_dense(joined, 1)) |>
    compile("sgd", "mse")
  shops <- data.frame(shop = kinds, size = y)
  fit_here(model, shops, y, devices = 1)
  expect_equal(
    suppressMessages(predict_here(
      model,
      list(y[2:3] |> as.matrix(), shop = factor(c("elm", "oak")))
    )),
    predict(model, shops[2:3, ], verbose = 0),
    tolerance = 1e-5
  )
})

test_that("a fit that has trained nothing leaves no names behind", {
  model <- small_model()
  expect_error(fit_here(model, x, y, validation_data = list(x, 1:2)), class = "kerasfleet_error")
  other <- `colnames<-`(x, letters[1:4])
  expect_no_message(fit_here(model, other, y, devices = 1))
  expect_error(predict_here(model, x), "no column `a`")
})

test_that("a checkpoint brings its names to another session's model", {
  folder <- withr::local_tempdir()
  first <- classifier()
  fit_here(first, x, kinds, checkpoint = folder, devices = 1)
  model <- classifier()
  control <- on_thread(resume = "always")
  suppressMessages(fit_here(model, \() NULL, checkpoint = folder, devices = 1, control = control))
  expect_equal(
    suppressMessages(evaluate_here(model, shuffled, factor(kinds, rev(levels(kinds))))),
    evaluate(first, x, kinds, verbose = 0),
    tolerance = 1e-5
  )
})

test_that("a trained model that has lost its names says once that it goes by position", {
  use_keras()
  x <- as.data.frame(numbers(8, 4))
  model <- small_model()
  predicting <- \(model) predict_distributed(model, x, verbose = 0, control = on_thread())
  expect_no_message(predicting(model))
  expect_no_message(fit_here(model, x, numbers(8, 1), verbose = 0))
  save_model(model, file <- withr::local_tempfile(fileext = ".keras"))
  for (loaded in list(load_model(file), load_model(file, compile = FALSE))) {
    expect_message(predicting(loaded), "by position", class = "kerasfleet_message_names")
    expect_no_message(predicting(loaded))
  }
})
