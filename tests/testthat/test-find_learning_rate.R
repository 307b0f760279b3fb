sample_on("jax")

test_that("a search leaves the model, its optimizer and its seeds as they were", {
  use_keras()
  x <- numbers(40, 4)
  y <- numbers(40, 1)
  run <- function(search) {
    model <- fragile_model()
    search(model)
    was_built <- model$optimizer$built
    fit_here(model, x, y, batch_size = 8)
    search(model)
    fit_here(model, x, y, batch_size = 8)
    c(result_of(model), was_built, stats::runif(1))
  }
  expect_identical(
    run(\(model) {
      find_learning_rate(model, x, y, batch_size = 16, steps = 20, control = on_thread())
    }),
    run(identity)
  )
})

test_that("each step has its own rate, and the loss that train_on_batch() gives", {
  use_keras()
  batches <- some_batches(rep(6, 7))
  schedule <- learning_rate_schedule_exponential_decay(0.1, 10, 0.5)
  model <- small_model(optimizer = optimizer_sgd(schedule, momentum = 0.5))
  search <- function(source) {
    find_learning_rate(model, source, from = 1e-3, to = 0.1, steps = 20, control = on_thread())
  }
  found <- search(replaying(batches))
  expect_equal(found$rate, 10^seq(-3, -1, length.out = 20))
  reference <- small_model(optimizer = optimizer_sgd(momentum = 0.5))
  losses <- Map(found$rate, rep_len(batches, 20), f = function(rate, batch) {
    reference$optimizer$learning_rate <- rate
    reset_state(reference$metrics[[1]])
    train_on_batch(reference, batch[[1]], batch[[2]])
  })
  expect_equal(found$loss, unname(unlist(losses)), tolerance = 1e-4)
  expect_identical(search(batch_source(\(i, epoch) batches[[i]], 7)), found)

  before <- flat_weights(model)
  drawn <- 0
  failing <- function() if ((drawn <<- drawn + 1) < 9) batches[[1]] else stop("no more")
  expect_error(search(failing), class = "kerasfleet_error_generator")
  expect_identical(flat_weights(model), before)
  expect_error(search(NULL), "`x` must be given")
  expect_error(
    find_learning_rate(model, 1, from = 2),
    "from < to",
    class = "kerasfleet_error_argument"
  )
  expect_error(find_learning_rate(model, 1, epochs = 2), "no argument `epochs`")
})

test_that("the search stops when the loss takes off, and its suggestion trains well", {
  use_keras()
  x <- scale(quakes[c("lat", "long", "depth", "stations")])
  y <- scale(quakes$mag)
  build <- function(rate) {
    set_random_seed(1)
    model <- keras_model_sequential(4) |> layer_dense(16, activation = "relu") |> layer_dense(1)
    compile(model, optimizer_sgd(rate), "mse")
  }
  found <- find_learning_rate(build(1), x, y, to = 100, control = on_thread())
  expect_lt(nrow(found), 180)
  expect_output(print(found), "Suggested rate: 0[.]0")
  withr::local_pdf(NULL)
  expect_identical(plot(found), found)
  loss_at <- function(rate) {
    fit_here(build(rate), x, y, epochs = 5, devices = 1)$metrics$loss[[5]]
  }
  # A linear model leaves 0.23 of the variance.
  expect_lt(loss_at(attr(found, "suggestion")), 0.25)
  expect_gt(loss_at(attr(found, "suggestion") / 100), 0.4)
})
