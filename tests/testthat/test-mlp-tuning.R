only_on("jax")

test_that("tune fits once for all values of `epochs`, and other engines tune as before", {
  use_keras()
  skip_if_not_installed("tune")
  tune <- tune::tune
  spec <- parsnip::mlp("regression", hidden_units = tune(), epochs = tune("passes"))
  grid <- tibble::as_tibble(expand.grid(hidden_units = c(2L, 5L), passes = c(2L, 4L, 7L)))
  other <- parsnip::set_engine(spec, "nnet")
  expect_identical(
    tune::min_grid(other, grid),
    asNamespace("tune")$min_grid.model_spec(other, grid)
  )

  fits <- 0
  counting <- callback_lambda(on_train_begin = function(logs) fits <<- fits + 1)
  spec <- parsnip::set_engine(spec, "kerasfleet", callbacks = counting)
  expect_setequal(generics::required_pkgs(spec), c("parsnip", "kerasfleet", "keras3"))
  all <- parsnip::mlp("regression", "kerasfleet", tune(), tune(), tune(), tune(), tune(), tune()) |>
    parsnip::set_engine("kerasfleet", batch_size = tune(), stop_iter = tune())
  expect_length(dials::grid_random(tune::extract_parameter_set_dials(all), size = 2), 8)

  trainers <- NULL
  control <- tune::control_grid(save_pred = TRUE, extract = function(workflow) {
    trainers <<- union(trainers, ps::ps_pid(trainer_of()))
    tune::extract_fit_parsnip(workflow)
  })
  folds <- withr::with_seed(1, rsample::vfold_cv(mtcars, 2))
  results <- with_fleet(tune::tune_grid(spec, mpg ~ ., folds, grid = grid, control = control))
  expect_identical(c(fits, length(trainers)), c(4, 1))
  expect_null(trainer_of())
  expect_setequal(tune::collect_metrics(results)$passes, grid$passes)
  fit <- results$.extracts[[1]]$.extracts[[1]]
  expect_named(fit$fit$shorter$weights, c("2", "4"))
  found <- subset(results$.predictions[[1]], hidden_units == 2 & passes == 4)
  expected <- parsnip::multi_predict(fit, mtcars[found$.row, ], epochs = 4)
  expect_identical(found$.pred, at_epoch(expected, 4)$.pred)
})

test_in_full("a stored fit predicts in a new session on the other backend, however loaded", {
  use_keras()
  folder <- withr::local_tempdir()
  with_r_layer <- function(inputs, outputs) {
    keras_model_sequential(inputs) |>
      layer_dense(4) |>
      layer_lambda(\(x) x * stretch) |>
      layer_soft() |>
      layer_dense(outputs)
  }
  environment(with_r_layer) <- globalenv()
  helpers <- quote(list(
    stretch = 2,
    soft = \(x) x / (stretch + op_abs(x)),
    layer_soft = Layer("Soft", call = \(x) soft(x))
  ))
  rlang::local_bindings(!!!eval(helpers, globalenv()), .env = globalenv())
  fits <- list(
    mlp_fit(mpg ~ ., mtcars, epochs = 3, dropout = 0.1),
    mlp_fit(mpg ~ ., mtcars, epochs = 3, engine = list(model = with_r_layer))
  )
  stored <- readRDS(test_path("fixtures", "format-1-mlp.rds"))
  fits <- c(fits, list(stored$fit))
  expected <- lapply(fits[1:2], parsnip::multi_predict, mtcars, epochs = 2:3)
  saveRDS(list(fits, c(expected, list(stored$predictions))), file.path(folder, "fits.rds"))

  script <- start_script(
    folder = folder,
    packages = "stats",
    env = c(KERAS_BACKEND = "tensorflow"),
    {
      loadNamespace("parsnip")
      stopifnot(!isNamespaceLoaded("kerasfleet"))
      saved <- readRDS("fits.rds")
      fits <- saved[[1]]
      stretch <- 3
      found <- lapply(fits, parsnip::multi_predict, mtcars, epochs = 2:3)
      testthat::expect_equal(found, saved[[2]], tolerance = 1e-5)
      stopifnot(
        nrow(predict(fits[[1]], mtcars)) == 32,
        "kerasfleet" %in% parsnip::show_engines("mlp")$engine
      )
      fits[[2]]$fit$rebuild$probe$y <- 9 + fits[[2]]$fit$rebuild$probe$y
      testthat::expect_error(
        kerasfleet::extract_keras_model(fits[[2]]),
        "no longer builds",
        class = "kerasfleet_error"
      )
      fits[[1]]$fit$version <- 3L
      testthat::expect_error(
        predict(fits[[1]], mtcars),
        "later release",
        class = "kerasfleet_error"
      )
    }
  )
  expect_script_succeeds(script)
})

test_that("each value of `epochs` that one fit cannot serve gets a fit of its own", {
  use_keras()
  local_fleet()
  linear <- function(inputs, outputs, optimizer) {
    compile(layer_dense(keras_model_sequential(inputs), outputs), optimizer, "mse")
  }
  engines <- list(
    list(model = function(inputs, outputs, epochs) {
      linear(inputs, outputs, optimizer_adam(learning_rate_schedule_cosine_decay(0.1, epochs)))
    }),
    list(model = \(inputs, outputs) linear(inputs, outputs, optimizer_adam(0.1, use_ema = TRUE))),
    list(keep_epochs = integer())
  )
  for (engine in engines) {
    # This is the value that min_grid() gives the longest fit.
    longest <- mlp_fit(
      mpg ~ wt,
      mtcars,
      epochs = structure(5, submodels = c(2, 5)),
      engine = engine
    )
    expect_identical(
      at_epoch(parsnip::multi_predict(longest, mtcars, epochs = 2), 2),
      predict(mlp_fit(mpg ~ wt, mtcars, epochs = 2, engine = engine), mtcars)
    )
  }
})

test_that("a release of parsnip that would drop arguments is refused", {
  loadNamespace("parsnip")
  local_mocked_bindings(oldest_tidymodels = c(parsnip = "99.0"))
  expect_error(mlp_fit(mpg ~ wt, mtcars), "needs parsnip 99.0", class = "kerasfleet_error")
})

test_that("a stored file that would run code is not loaded", {
  use_keras()
  fit <- mlp_fit(mpg ~ wt, mtcars, epochs = 1)
  code <- "__import__('keras').layers.Lambda(lambda x: x, output_shape=(1,))"
  model <- keras_model_sequential(1, layers = list(reticulate::py_eval(code)))
  fit$fit$file <- suppressWarnings(model_file(model, may_fail = FALSE))
  expect_error(predict(fit, mtcars), "cannot be loaded.*arbitrary code", class = "kerasfleet_error")
})

test_that("GPUs are divided among the daemons that share them", {
  daemons <- function(count, has_python = FALSE) {
    rep(list(list(host = "box", gpus = c("2", "3", "5", "7"), has_python = has_python)), count)
  }
  expect_equal(divide_gpus(daemons(3), 1), c("2", "3", "5"), ignore_attr = TRUE)
  expect_equal(divide_gpus(daemons(2), 2), c("2,3", "5,7"), ignore_attr = TRUE)
  expect_error(divide_gpus(daemons(5), 1), "box has 4 GPUs", class = "kerasfleet_error_argument")
  expect_error(divide_gpus(daemons(1, TRUE), 1), "started Python", class = "kerasfleet_error")
})

test_in_full("each of mirai's daemons keeps a trainer, and gives the session's result", {
  expect_script_succeeds(start_script({
    soft <- \(x) x / (1 + op_abs(x))
    layer_soft <- Layer("Soft", call = \(x) soft(x))
    network <- \(inputs, outputs) {
      keras_model_sequential(inputs) |> layer_soft() |> layer_dense(outputs)
    }
    spec <- parsnip::set_engine(
      parsnip::mlp("regression", epochs = 3),
      "kerasfleet",
      model = network
    )
    soft <- \(x) x / (2 + op_abs(x)) # The workers get it as it is when the tuning starts.
    folds <- withr::with_seed(1, rsample::vfold_cv(mtcars, 4))
    child <- function(...) ps::ps_pid(ps::ps_children()[[1]])
    resampled <- function() {
      control <- tune::control_resamples(extract = child)
      withr::with_seed(1, tune::fit_resamples(spec, mpg ~ ., folds, control = control))
    }
    mirai::daemons(url = paste0("ipc://", tempfile()))
    mirai::launch_local(2)
    stopifnot(nrow(fleet_daemons()) == 2)
    parallel <- resampled()
    trainers <- lapply(unique(unlist(tune::collect_extracts(parallel)$.extracts)), ps::ps_handle)
    stopifnot(length(trainers) <= 2)
    mirai::daemons(0)
    wait_until(\() all(vapply(trainers, has_ended, TRUE)))
    alone <- with_fleet(resampled())
    testthat::expect_equal(tune::collect_metrics(parallel), tune::collect_metrics(alone))
  }))
})

test_in_full("Ctrl-C stops the tuning, and leaves no trainer", {
  script <- start_script({
    said <- callback_lambda(on_train_begin = \(logs) cat("training\n", file = stderr()))
    spec <- parsnip::mlp("regression", epochs = 1e5) |>
      parsnip::set_engine("kerasfleet", callbacks = said, keep_epochs = integer())
    ending <- tryCatch(
      with_fleet(tune::fit_resamples(spec, mpg ~ ., rsample::vfold_cv(mtcars, 4))),
      interrupt = class
    )
    stopifnot(fit_report()$status == "interrupted", is.null(trainer_of()))
    stopifnot("interrupt" %in% ending || all(lengths(ending$.metrics) == 0))
  })
  script$await("training")
  signal_group(script$pid, tools::SIGINT)
  expect_script_succeeds(script)
})
