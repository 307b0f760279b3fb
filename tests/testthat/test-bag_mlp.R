sample_on("jax")

bag_fit <- function(formula, data, ..., engine = list(), weights = NULL) {
  testthat::skip_if_not_installed("parsnip")
  mode <- if (is.factor(eval(formula[[2]], data))) "classification" else "regression"
  engine$control <- engine$control %||% on_thread()
  spec <- rlang::inject(parsnip::set_engine(parsnip::bag_mlp(mode, ...), "kerasfleet", !!!engine))
  withr::with_seed(1, parsnip::fit(spec, formula, data, case_weights = weights))
}

test_guarantee(
  "same answer",
  "a bag learns from a table as it is, and its model is the mean of its members",
  {
    use_keras()
    data <- withr::with_seed(
      1,
      data.frame(a = stats::rlnorm(90, 9, 2), b = stats::rnorm(90), same = 3)
    )
    data$y <- 1000 + 50 * log(data$a) - 100 * data$b
    data$b[[1]] <- 1e9
    members <- NULL
    local_mocked_bindings(
      picked_shares = function(held_out, truth) 1:4 / 10,
      setting_numbers = function(x) {
        members <<- x
        rep(1:4, each = 5)
      }
    )
    fit <- bag_fit(y ~ ., data[1:70, ], hidden_units = 8, epochs = 40)
    new <- data[71:90, ]
    found <- predict(fit, new)$.pred
    expect_lt(sqrt(mean((found - new$y)^2)), stats::sd(new$y) / 2)
    expect_identical(predict(fit, transform(new, same = 1e6))$.pred, found)
    expect_output(print(fit), "hidden_units: 8;.*epochs: 40.*Held-out RMSE: [0-9]+.*share")

    x <- mlp_inputs(fit$fit, new)
    each <- lapply(split(unclass(members), rep(1:4, each = 5)), mean_predictions, x)
    expected <- unscaled(Reduce(`+`, Map(`*`, each, 1:4 / 10)), fit$fit$outcomes)
    expect_equal(found, c(expected), tolerance = 1e-5)
  }
)

test_in_full("a bag takes rare classes and more columns than rows, and predicts in a new session", {
  use_keras()
  data <- as.data.frame(numbers(30, 80))
  data$y <- factor(
    c("rare", ifelse(data$V1[-1] > 0, "up", "down")),
    c("up", "down", "rare", "none")
  )
  fit <- bag_fit(y ~ ., data, hidden_units = 4, epochs = 6)
  found <- as.matrix(predict(fit, data, type = "prob"))
  expect_identical(colnames(found), paste0(".pred_", levels(data$y)))
  expect_equal(rowSums(found), rep(1, 30))
  expect_gte(min(found), 0.999 / (31 * 4))
  again <- bag_fit(y ~ ., data, hidden_units = 4, epochs = 6, engine = list(devices = 2))
  expect_equal(as.matrix(predict(again, data, type = "prob")), found, tolerance = 1e-5)
  path <- withr::local_tempfile()
  saveRDS(list(fit, data, found), path)
  other <- c(KERAS_BACKEND = if (on_jax()) "tensorflow" else "jax", PYTHONPATH = "")
  expect_script(packages = "parsnip", env = other, {
    stored <- readRDS(!!path)
    found <- as.matrix(predict(stored[[1]], stored[[2]], type = "prob"))
    expect_equal(found, stored[[3]], tolerance = 1e-4)
  })
})

test_that("folds are whole batches, keep a row's copies together, and give spare rows no weight", {
  counts <- rep(c(1L, 3L, 0L), 200)
  data <- mlp_data(data.frame(a = 1:600), factor(1:600 > 590), counts, 0, NULL)
  rows <- withr::with_seed(1, bag_rows(data))
  expect_identical(unique(c(table(rows$fold)) %% rows$batch_size), 0)
  expect_equal(tabulate(rows$number[rows$weight > 0], 600), counts)
  expect_identical(max(tapply(rows$fold, rows$number, \(its) length(unique(its)))), 1L)
  expect_error(
    kerasfleet_bag(data.frame(a = 1), 1),
    "two rows",
    class = "kerasfleet_error_argument"
  )
})

test_that("shares follow the held-out rows as far as their number allows", {
  shares <- function(rows) {
    y <- matrix(numbers(rows))
    held_out <- list(y + c(numbers(rows, from = 9999)) / 4, 0 * y)
    picked_shares(held_out, list(y = y, weight = rep(1, rows), has_classes = FALSE))[[1]]
  }
  expect_lt(shares(5), 0.7)
  expect_gt(shares(5000), 0.85)

  # A model that says 90% is right three times in four.
  truth <- list(y = diag(2)[rep(c(1, 1, 1, 2), 500), ], weight = rep(1, 2000), has_classes = TRUE)
  sure <- matrix(c(0.9, 0.1), 2000, 2, byrow = TRUE)
  expect_equal(calibrated(sure, calibration_for(sure, truth))[[1]], 0.75, tolerance = 0.02)
})

test_in_full("tune finds a bag's arguments, and each holds for the fit", {
  use_keras()
  testthat::skip_if_not_installed("tune")
  spec <- parsnip::bag_mlp(
    "regression",
    hidden_units = 3,
    penalty = tune::tune(),
    epochs = tune::tune()
  )
  spec <- parsnip::set_engine(spec, "kerasfleet", control = on_thread())
  expect_setequal(tune::extract_parameter_set_dials(spec)$id, c("penalty", "epochs"))
  results <- withr::with_seed(
    1,
    tune::tune_grid(
      spec,
      mpg ~ wt + hp,
      rsample::validation_set(rsample::initial_validation_split(mtcars, c(0.5, 0.4))),
      grid = data.frame(penalty = c(0.01, 30), epochs = c(30, 31)),
      control = tune::control_grid(extract = \(flow) parsnip::extract_fit_engine(flow)$settings)
    )
  )
  settings <- results$.extracts[[1]]$.extracts
  expect_identical(settings[[2]], list(hidden_units = 3L, penalty = 30, epochs = 31L))
  errors <- results$.metrics[[1]]$.estimate[results$.metrics[[1]]$.metric == "rmse"]
  expect_lt(errors[[1]], errors[[2]])
})
