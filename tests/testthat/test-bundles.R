sample_on("tensorflow")

# Short steps travel in bundles. `prefetch = 1` leaves no room for any, and so is their oracle
# for the last bit. That for the answer is Keras.
many_batches <- function(n = 400) {
  rows <- replace(rep(4, n), c(150, 151, 290), c(3, 1, 6))
  some_batches(rows)
}

# Has bundles of up to 16 asked for, however slow the machine is. The test fails unless one is made.
local_bundles <- function(frame = parent.frame()) {
  use_keras()
  core()
  watching <- reticulate::import_from_path("bundles", test_path("fixtures"))
  watching$start()
  withr::defer(expect_gt(watching$stop(), 1), frame)
}

test_that("bundles of a generator train what single batches do, to the bit", {
  local_bundles()
  batches <- many_batches()
  train <- function(model, ...) {
    fit_here(model, replaying(batches), epochs = 2, seed = 1, verbose = 0, control = on_thread(...))
    result_of(model)
  }
  expect_identical(train(fragile_model()), train(fragile_model(), prefetch = 1))

  model <- small_model(optimizer = "sgd")
  train(model)
  expect_same_weights(model, train_on_each(small_model(optimizer = "sgd"), rep(batches, 2)))
})

test_in_full("bundles of a batch_source() train what single batches do, up to one that fails", {
  batches <- many_batches(300)
  train <- function(workers, broken = 0, ...) {
    model <- fragile_model()
    source <- batch_source(n = 300, workers = workers, function(i, epoch) {
      if (i == broken) {
        stop("broken")
      }
      list(batches[[i]][[1]] + stats::runif(1), batches[[i]][[2]])
    })
    outcome_of(model, source, epochs = 2, seed = 1, verbose = 0, control = on_thread(...))
  }
  use_keras()
  singles <- train(0, prefetch = 1)
  broken <- train(0, 233, prefetch = 1)
  for (workers in c(0, 2)) {
    local({
      local_bundles()
      expect_identical(train(workers)$state, singles$state)
      outcome <- train(workers, 233)
      expect_match(outcome$said, "failed at batch 233")
      expect_equal(outcome$report$steps, 232)
      expect_identical(outcome$state, broken$state)
    })
  }
})

test_that("a batch with large ids is not bundled with one that may become floats", {
  local_bundles()
  id <- keras_input(1, dtype = "int32")
  model <- Model("Own", call = \(x) super$call(x))(id, op_mod(id, 1000L))
  batches <- c(list(matrix(1)), rep(list(matrix(2L)), 40), rep(list(matrix(1000000003L)), 40))
  predicted <- predict_distributed(model, replaying(batches), control = on_thread())
  expect_equal(c(predicted), rep(1:3, c(1, 40, 40)))
})

test_that("bundles of arrays give fit()'s weights and predict()'s rows", {
  local_bundles()
  x <- numbers(2003, 4)
  y <- numbers(2003, 1, from = 7)
  model <- small_model(optimizer = "sgd")
  reference <- small_model(optimizer = "sgd")
  fit_here(model, x, y, batch_size = 5, epochs = 2, shuffle = FALSE, verbose = 0)
  fit(reference, x, y, batch_size = 5, epochs = 2, shuffle = FALSE, verbose = 0)
  expect_same_weights(model, reference)
  for (size in c(1, 5)) {
    expect_equal(
      predict_distributed(model, x, batch_size = size, devices = 2, control = on_thread()),
      predict(model, x, verbose = 0),
      tolerance = 1e-5
    )
  }
})

test_that("a large array is shuffled as a small one is", {
  local_bundles()
  x <- numbers(600, 4)
  padded <- cbind(x, matrix(0, 600, 1996)) # It is copied into row order first.
  train <- function(x) {
    model <- keras_model_sequential(ncol(x)) |> layer_dense(1, kernel_initializer = "zeros")
    compile(model, optimizer = "sgd", loss = "mse")
    fit_here(model, x, numbers(600, 1), batch_size = 7, epochs = 2, seed = 3, verbose = 0)
    get_weights(model)[[1]][1:4]
  }
  expect_equal(train(padded), train(x), tolerance = 1e-5)
})

test_that("a fault in the middle of a bundle names its batch, and keeps those before it", {
  local_bundles()
  batches <- many_batches()
  reference <- train_on_each(small_model(optimizer = "sgd"), batches[1:332])
  faults <- list(
    kerasfleet_error_generator = function(batch) stop("broken"),
    kerasfleet_error_batch = function(batch) list(batch[[1]] * NA, batch[[2]])
  )
  for (class in names(faults)) {
    drawn <- 0
    generator <- function() {
      drawn <<- drawn + 1
      if (drawn == 333) faults[[class]](batches[[drawn]]) else batches[[drawn]]
    }
    model <- small_model(optimizer = "sgd")
    expect_error(
      fit_here(model, generator, steps_per_epoch = 400, verbose = 0),
      "atch 333",
      class = class
    )
    expect_identical(steps_taken(model), 332L)
    expect_same_weights(model, reference)
  }
})

test_that("no bundle is drawn ahead into the next epoch", {
  local_bundles()
  drawn <- 0
  at_ends <- NULL
  generator <- function() {
    drawn <<- drawn + 1
    list(numbers(2, 4), numbers(2, 1))
  }
  note <- callback_lambda(on_epoch_end = function(epoch, logs) at_ends <<- c(at_ends, drawn))
  model <- small_model()
  fit_here(model, generator, steps_per_epoch = 501, epochs = 3, callbacks = note, verbose = 0)
  expect_identical(at_ends, c(501, 1002, 1503))
  expect_identical(steps_taken(model), 1503L)
})
