sample_on("tensorflow")

# Runs the same call through fit() on one device and through two replicas.
expect_like_fit <- function(arguments, build = \() small_model(metrics = "mae")) {
  model <- build()
  reference <- build()
  ours <- do.call(fit_here, c(list(model), arguments()))
  theirs <- do.call(fit, c(list(reference), arguments()))
  expect_same_weights(model, reference)
  expect_equal(ours$metrics, theirs$metrics, tolerance = 1e-5)
  expect_equal(ours$params[c("epochs", "steps")], theirs$params[c("epochs", "steps")])
}

x <- numbers(45, 4)
y <- numbers(45, 1, from = 7)

test_that("the arguments have fit()'s names and defaults", {
  use_keras()
  methods <- c(fit = "fit", evaluate = "evaluate", predict = "predict")
  for (name in methods) {
    theirs <- formals(asNamespace("keras3")[[paste0(name, ".keras.src.models.model.Model")]])
    ours <- formals(get(paste0(name, "_distributed")))
    expect_equal(as.list(ours)[seq_along(theirs)], as.list(theirs))
  }
})

test_that("arrays are split, weighted and validated as under fit()", {
  use_keras()
  expect_like_fit(\() list(x, y, epochs = 2, shuffle = FALSE, validation_split = 0.2))
  expect_like_fit(\() {
    list(
      x,
      y,
      batch_size = 11,
      sample_weight = abs(y[, 1]),
      shuffle = FALSE,
      initial_epoch = 2,
      epochs = 5,
      validation_data = list(x, -y),
      validation_batch_size = 7,
      validation_steps = 3,
      validation_freq = 2
    )
  })
  expect_like_fit(\() list(x, y, batch_size = 5, steps_per_epoch = 3, epochs = 4, shuffle = FALSE))
  expect_like_fit(\() {
    list(
      x,
      factor(y > 0),
      shuffle = FALSE,
      class_weight = list("0" = 0.5, "1" = 3)
    )
  })
})

test_that("jit_compile and steps_per_execution do not change a fit", {
  use_keras()
  model <- small_model(jit_compile = TRUE, steps_per_execution = 3L)
  fit_here(model, replaying(some_batches()))
  expect_same_weights(model, train_on_each(small_model(), some_batches()))
})

test_that("shuffling takes every row once, in a new order for each epoch", {
  use_keras()
  peek <- as_step(\(model, data) list(row = op_mean(data[[1]])))
  model <- Model("Peek", call = \(x) x, train_step = peek)()
  compile(model)
  rows <- NULL
  note <- callback_lambda(on_train_batch_end = function(batch, logs) rows <<- c(rows, logs$row))
  fit_here(
    model,
    data.frame(row = 1:8),
    1:8,
    batch_size = 1,
    epochs = 2,
    callbacks = note,
    seed = 1
  )
  expect_setequal(rows[1:8], 1:8)
  expect_setequal(rows[9:16], 1:8)
  expect_false(identical(rows[1:8], rows[9:16]))
})

as_dataset <- function() {
  tfdatasets::tensor_slices_dataset(list(op_array(x, "float32"), op_array(y, "float32"))) |>
    tfdatasets::dataset_batch(8)
}

test_that("a dataset that shuffles gives each epoch the order of its next pass", {
  use_keras()
  shuffling <- \(...) tfdatasets::dataset_shuffle(as_dataset(), 100, seed = 1, ...)
  dataset <- shuffling()
  passes <- replicate(3, reticulate::iterate(dataset$as_numpy_iterator(), simplify = FALSE))
  expect_false(identical(passes[, 1], passes[, 2]))
  model <- small_model()
  fit_here(model, shuffling(), epochs = 3)
  expect_same_weights(model, train_on_each(small_model(), passes))

  expect_like_fit(\() list(shuffling(reshuffle_each_iteration = FALSE), epochs = 3))
})

test_in_full("datasets and Python sources train as under fit(), in any mix", {
  use_keras()
  expect_like_fit(\() list(as_dataset(), epochs = 2, shuffle = FALSE, validation_data = list(x, y)))
  expect_like_fit(\() {
    list(
      tfdatasets::dataset_repeat(as_dataset()),
      steps_per_epoch = 4,
      epochs = 2,
      shuffle = FALSE,
      validation_data = as_dataset()
    )
  })

  python <- reticulate::py_run_string(
    local = TRUE,
    "
import keras
class Slices(keras.utils.PyDataset):
    def __init__(self, x, y):
        super(type(self), self).__init__()
        self.x, self.y = x.copy(), y.copy()
    def __len__(self): return 5
    def __getitem__(self, i): return self.x[9 * i:9 * i + 9], self.y[9 * i:9 * i + 9]
"
  )
  slices <- \() python$Slices(x, y)
  expect_like_fit(\() list(slices(), epochs = 2, shuffle = FALSE, validation_data = slices()))

  model <- small_model()
  fit_here(
    model,
    reticulate::as_iterator(slices()),
    validation_data = reticulate::py_iterator(cycling()),
    validation_steps = 2
  )
  reference <- small_model()
  fit(reference, x, y, batch_size = 9, shuffle = FALSE)
  expect_same_weights(model, reference)
})

for (isolation in c("process", "session")) {
  test_that(paste("a dataset may hold R code:", isolation), {
    use_keras()
    tf <- tf_module()
    dataset <- as_dataset() |>
      tfdatasets::dataset_map(num_parallel_calls = 2L, function(x, y) {
        x <- tf$py_function(function(x) tf$multiply(x, 2), list(x), tf$float32)
        list(
          x,
          tf$numpy_function(function(y) reticulate::np_array(-y, "float32"), list(y), tf$float32)
        )
      }) |>
      tfdatasets::dataset_prefetch(3)
    model <- small_model()
    before <- traces_of_fits()
    fit_here(
      model,
      tfdatasets::dataset_repeat(dataset),
      steps_per_epoch = 6,
      epochs = 2,
      validation_data = dataset,
      control = fleet_control(isolation = isolation)
    )
    expect_equal(traces_of_fits(), before)
    reference <- small_model()
    fit(reference, 2 * x, -y, batch_size = 8, epochs = 2, shuffle = FALSE)
    expect_same_weights(model, reference)
  })

  test_that(paste("evaluation and prediction return what Keras returns:", isolation), {
    use_keras()
    model <- small_model(metrics = "mae")
    control <- fleet_control(isolation = isolation)
    expect_equal(
      evaluate_distributed(model, x, y, batch_size = 11, devices = 3, control = control),
      evaluate(model, x, y),
      tolerance = 1e-5
    )
    expect_equal(
      predict_distributed(model, x, batch_size = 11, devices = 3, control = control),
      predict(model, x),
      tolerance = 1e-5
    )
  })
}

test_that("predictions keep a model's output structure, from any source", {
  use_keras()
  input <- keras_input(4)
  model <- keras_model(input, list(wide = layer_dense(input, 3), narrow = layer_dense(input, 1)))
  predicted <- function(data) predict_distributed(model, data, devices = 2, control = on_thread())
  expected <- predict(model, x)
  expect_equal(predicted(as_dataset()), expected, tolerance = 1e-5)
  expect_equal(predicted(replaying(list(x[1:44, ], list(x[45, ], 1)))), expected, tolerance = 1e-5)
})

test_that("a dataset's failure is a generator error, and its limits are named", {
  use_keras()
  tf <- tf_module()
  failing <- tfdatasets::dataset_map(as_dataset(), function(x, y) {
    list(tf$py_function(function(x) stop("no such image"), list(x), tf$float32), y)
  })
  expect_error(
    fit_here(small_model(), failing),
    "no such image",
    class = "kerasfleet_error_generator"
  )
  ragged <- tf$data$Dataset$from_tensors(tf$ragged$constant(list(list(1), list(2, 3))))
  expect_error(fit_here(small_model(), ragged), "ragged", class = "kerasfleet_error_argument")
  endless <- tfdatasets::dataset_repeat(as_dataset())
  expect_error(fit_here(small_model(), endless), "never ends", class = "kerasfleet_error_argument")
})

test_that("tfruns records a fit's metrics and properties", {
  use_keras()
  withr::local_dir(withr::local_tempdir())
  writeLines("fit_here(small_model(), cycling(), steps_per_epoch = 2, epochs = 3)", "train.R")
  suppressMessages(tfruns::training_run(
    "train.R",
    echo = FALSE,
    view = FALSE,
    envir = environment()
  ))
  run <- tfruns::ls_runs()
  expect_equal(run$metric_loss, fit_report()$history$metrics$loss[[3]], tolerance = 1e-3)
  expect_equal(c(run$epochs, run$epochs_completed), c(3, 3))
  expect_equal(run$optimizer, "Adam")
})

test_that("view_metrics sends the live plot to the viewer", {
  use_keras()
  page <- NULL
  expect_warning(
    fit_here(small_model(), cycling(), steps_per_epoch = 2, epochs = 2, view_metrics = TRUE),
    "without its live plot"
  )
  local_mocked_bindings(
    getThemeInfo = \() list(),
    readRStudioPreference = \(name, default) default,
    .package = "rstudioapi"
  )
  withr::local_options(viewer = function(url, ...) page <<- url)
  fit_here(small_model(), cycling(), steps_per_epoch = 2, epochs = 2, view_metrics = TRUE)
  expect_match(paste(readLines(file.path(dirname(page), "metrics.json")), collapse = ""), "loss")
})

test_that("arrays are not copied as a whole, by R or by NumPy", {
  use_keras()
  large <- matrix(0.5, 2e6, 4)
  targets <- large[, 1, drop = FALSE]
  model <- small_model()
  tracer <- reticulate::import("tracemalloc")
  tracer$start()
  withr::defer(tracer$stop())
  before <- gc(reset = TRUE)[["Vcells", "max used"]]
  fit_here(
    model,
    large,
    targets,
    batch_size = 32,
    steps_per_epoch = 3,
    validation_split = 1e-5,
    shuffle = FALSE
  )
  in_r <- 8 * (gc()[["Vcells", "max used"]] - before)
  expect_lt(in_r + tracer$get_traced_memory()[[2]], object.size(large) / 2)
})
