sample_on("jax")

for (seed in sampled(2:9, 1 + on_jax())) {
  test_guarantee("same answer", sprintf("the members of random call %d are their fits", seed), {
    use_keras()
    local_fleet()
    call <- random_together_call(seed)
    fits <- together(call, devices = 1 + seed %% 2)
    expect_identical(nrow(fits), 8L)
    for (row in c(2, 7)) {
      expect_member_is_its_fit(fits, row, call)
    }
  })
}

test_that("a member does not depend on the others or on the devices, and one may diverge", {
  use_keras()
  call <- plain_call()
  stream <- withr::with_seed(1, list(fits <- together(call), stats::runif(1)))[[2]]
  expect_identical(stream, withr::with_seed(1, stats::runif(1)))
  expect_named(
    fits,
    c("rate", "fold", "run", "seed", "status", "epoch", "loss", "val_loss", ".member")
  )
  expect_warning(
    more <- together(plain_call(c(1e30, 0.3, 0.05, 0.01)), runs = 2, devices = 2),
    "6 members diverged: row 1 \\(rate = 1e\\+30, fold = 1, run = 1\\)",
    class = "kerasfleet_warning_divergence"
  )
  expect_identical(more$status, rep(c("diverged", "completed"), c(6, 18)))
  expect_true(all(is.finite(flat_weights(extract_keras_model(more[1, ])))))
  expect_identical(weights_of(more[c(19:21, 13:15), ]), weights_of(fits))
  expect_warning(found <- predict(more[c(1, 19:21), ]), "leaves out 1 member")
  expect_identical(found, predict(fits[1:3, ]))
  expect_identical(summary(more)$diverged, c(6L, 0L, 0L, 0L))
  by_fold <- tapply(more$val_loss[7:12], more$fold[7:12], mean)
  expect_equal(summary(more)$val_loss[1:2], c(NA, mean(by_fold)))
  expect_equal(summary(more)$val_loss_se[[2]], stats::sd(by_fold) / sqrt(3))
})

test_in_full("what differs only in a trace, or only outside training, is not shared", {
  use_keras()
  call <- plain_call()
  call$build <- function(warmth) {
    offset <- stats::rnorm(1) # Each run has another.
    layer <- Layer("Warm", call = \(x, training = FALSE) x * (if (training) 1 else warmth) + offset)
    keras_model_sequential(4) |> layer_dense(1) |> layer() |> compile("sgd", "mse")
  }
  call$grid <- data.frame(warmth = c(1, 2))
  fits <- together(call, runs = 2)
  for (row in c(1, 4, 12)) {
    expect_member_is_its_fit(fits, row, call)
  }
})

test_in_full("resamples, a model without a shape, a step of the user's and a metric that stays", {
  use_keras()
  testthat::skip_if_not_installed("rsample")
  metric_seen <- Metric(
    "Seen",
    initialize = function(...) {
      super$initialize(...)
      self$rows <- self$add_variable(shape(), "zeros", name = "rows")
    },
    update_state = \(y, p, sample_weight = NULL) self$rows$assign_add(op_sum(op_ones_like(p))),
    result = \() self$rows * 1,
    reset_state = \() NULL
  )
  call <- plain_call(0.05)
  call$build <- function(rate) {
    model <- keras_model_sequential() |> layer_dense(3) |> layer_dense(1)
    compile(model, optimizer_sgd(rate), "mse", metrics = list(metric_seen(name = "seen")))
  }
  call$folds <- withr::with_seed(1, rsample::bootstraps(as.data.frame(call$x), 2))
  fits <- together(call)
  expect_identical(fits$fold, call$folds$id)
  expect_member_is_its_fit(fits, 2, call, training = call$folds$splits[[2]]$in_id)

  # This step returns the last batch's loss, but Keras logs its metric at the epoch's end.
  own <- Model(
    "Own",
    train_step = function(...) {
      result <- super$train_step(...)
      if (on_jax()) {
        reticulate::tuple(list(loss = op_zeros(shape())), result[[2]])
      } else {
        list(loss = op_zeros(shape()))
      }
    }
  )
  call$build <- function(rate) {
    input <- keras_input(4)
    compile(own(input, layer_dense(input, 1)), optimizer_sgd(rate), "mse")
  }
  call$folds <- NULL
  expect_member_is_its_fit(together(call), 1, call)
})

test_guarantee("work is kept", "members outlive Ctrl-C, a killed trainer and a cut link", {
  script <- start_script({
    call <- plain_call()
    call$grid$batch_size <- c(8, 4)
    call$grid$epochs <- c(3, 400)
    whole <- together(call)
    # The progress bar's updates are the only code of ours that runs between epochs.
    striking <- function(strike, ...) {
      is_due <- TRUE
      suppressMessages(trace("update_bar", where = asNamespace("kerasfleet"), print = FALSE, \() {
        request <- parent.frame()$request
        if (is_due && request$phase == "Epochs" && request$step > 60) {
          is_due <<- FALSE
          strike()
        }
      }))
      suppressMessages(together(call, verbose = 1, ...))
    }
    interrupt <- \() tools::pskill(Sys.getpid(), tools::SIGINT)
    tryCatch(striking(interrupt, checkpoint = "kept"), interrupt = \(condition) NULL)
    stopifnot(fit_report()$status == "interrupted")
    stopifnot(identical(weights_of(fit_report()$members), weights_of(whole[1:3, ])))
    far <- fleet_control(launcher = far_python())
    resumed <- striking(\() ps::ps_kill(launcher_of()), checkpoint = "kept", control = far)
    stopifnot(identical(weights_of(resumed), weights_of(whole)), fit_report()$restarts == 1)
    killed <- striking(\() ps::ps_kill(trainer_of()), control = fleet_control())
    stopifnot(identical(weights_of(killed), weights_of(whole)), fit_report()$restarts == 1)
    stopifnot(!length(children_of()))
  })
  script$finish(300)
  expect_script_succeeds(script)
})

test_that("a member is finished when it ends, and another takes its place", {
  use_keras()
  call <- plain_call(c(0.01, 0.02, 1:7 / 200))
  call$grid$epochs <- c(1e6, rep(2, 8))
  local_mocked_bindings(update_bar = function(bar, title, request) {
    if (isTRUE(request$logs$left == 3)) message("enough")
  })
  tryCatch(together(call, verbose = 1), message = do_nothing)
  finished <- fit_report()$members
  expect_identical(nrow(finished), 24L)
  call$grid <- call$grid[9, ]
  expect_identical(weights_of(finished[22:24, ]), weights_of(together(call)))
})

test_that("a checkpoint has a larger grid train only what is new, and no other member", {
  use_keras()
  folder <- withr::local_tempfile()
  stored <- \(call, ...) hearing(together(call, checkpoint = folder, seed = NULL, ...))
  first <- stored(plain_call(0.05))$value
  larger <- stored(plain_call())
  expect_match(toString(larger$said), "has 3 of the 6 members finished")
  expect_identical(weights_of(larger$value[4:6, ]), weights_of(first))
  files <- dir(folder, "^member-", full.names = TRUE)
  writeBin(raw(9), files[[1]])
  again <- stored(plain_call())
  expect_match(toString(again$said), "is damaged.*has 5 of the 6")
  expect_identical(weights_of(again$value), weights_of(larger$value))
  other <- plain_call(0.05)
  other$y[[1]] <- 9
  expect_no_match(toString(stored(other)$said), "checkpoint has")
  expect_no_match(toString(stored(plain_call(0.05), shuffle = FALSE)$said), "checkpoint has")
})

test_that("the result survives dplyr and a file, and holds no row of the data", {
  use_keras()
  x <- data.frame(a = 0.123456789 + 1:24, b = c(numbers(24)))
  layer_twice <- Layer("Twice", call = \(x) 2 * x)
  build <- function(kind) {
    model <- keras_model_sequential(ncol(x)) |> layer_dense(1)
    compile(if (kind == "own") layer_twice(model) else model, optimizer_adam(0.1), "mse")
  }
  grid <- expand.grid(kind = c("plain", "own"))
  fits <- together(list(build = build, x = x, y = x$b, grid = grid, folds = 2, epochs = 2))
  bytes <- serialize(fits, NULL)
  for (size in c(4, 8)) {
    for (endian in c("big", "little")) {
      value <- writeBin(x$a[[5]], raw(), size = size, endian = endian)
      expect_length(grepRaw(value, bytes, fixed = TRUE), 0)
    }
  }
  each <- lapply(1:4, \(row) as.array(extract_keras_model(fits[row, ])(unname(as.matrix(x)))))
  read <- unserialize(bytes)
  expect_equal(predict(read, x[2:1]), Reduce(`+`, each) / 4, tolerance = 1e-5)
  expect_error(predict(read, x[1]), class = "kerasfleet_error_batch")
  expect_error(predict(read, transform(x, b = NA_real_)), "impute missing values\\.")
  expect_true(is.finite(
    evaluate(extract_keras_model(read[1, ]), as.matrix(x), x$b, verbose = 0)$loss
  ))
  own <- read |> dplyr::filter(kind == "own") |> dplyr::arrange(-fold) |> dplyr::mutate(more = 1)
  expect_identical(predict(own), predict(fits[3:4, ]))
  expect_identical(summary(dplyr::bind_rows(own, read[1:2, ]))$members, c(2L, 2L))
  best <- read |> dplyr::group_by(kind) |> dplyr::slice_min(val_loss) |> dplyr::rename(type = kind)
  best <- best |> dplyr::mutate(rank = 1) |> dplyr::select(type, .member) |> dplyr::ungroup()
  expect_identical(as.character(summary(best)$type), c("plain", "own"))
  other <- together(list(build = build, x = x[24:1, ], y = x$b, grid = grid, folds = 2, epochs = 1))
  both <- dplyr::bind_rows(a = fits, b = other, .id = "call")
  expect_identical(summary(both)$call, c("a", "a", "b", "b"))
  expect_error(predict(both), "the same data", class = "kerasfleet_error_argument")
  withr::with_pdf(NULL, expect_invisible(plot(own)))
  expect_error(extract_keras_model(read[1:5]), "`.member`", class = "kerasfleet_error_argument")
  read$.member[[1]]$source$version <- 99L
  expect_error(predict(read), "later release", class = "kerasfleet_error_model")
})

test_that("what cannot be trained together is refused, with its cause", {
  use_keras()
  call <- plain_call()
  refused <- function(text, ..., class = "argument") {
    expect_error(together(call, ...), text, class = paste0("kerasfleet_error_", class))
  }
  refused("no generator.*fleet_map", x = cycling())
  refused("no callbacks.*fleet_map", callbacks = list())
  refused("Did you mean `patience`", patiense = 2)
  refused("needs `folds`", patience = 2, folds = NULL)
  refused("each of the 24 rows", folds = 1:3)
  refused("rows to hold out", folds = rep(1, 24))
  refused("no such argument", grid = data.frame(units = 1))
  refused("own column", grid = data.frame(seed = 1))
  refused("NA", x = replace(call$x, 3, NA), class = "batch")
  failing <- \(rate) if (rate > 0.02) stop("too fast") else call$build(rate)
  refused("failed for row 2 of `grid`.*too fast", build = failing, class = "model")
  bare <- \(rate) if (rate > 0.02) keras_model_sequential(4) |> layer_dense(1) else call$build(rate)
  refused("not compiled.*row 2 of `grid`", build = bare, class = "model")
  refused("not found", control = fleet_control(launcher = "no-such-command"), class = "launcher")
  only <- call$build(0.1)
  refused("same model twice", build = \(rate) only, class = "model")
  classes <- \(rate) {
    compile(layer_dense(keras_model_sequential(4), 2), "sgd", "sparse_categorical_crossentropy")
  }
  refused("Row 2 of `y` has the label 2", build = classes, y = rep(1:2, 12), class = "batch")
  wide <- \(rate) compile(layer_dense(layer_dense(keras_model_sequential(4), 1e4), 1), "sgd", "mse")
  refused("more than 2 GB", build = wide, runs = 4000)
  expect_identical(fit_report()$steps, 0L)
})
