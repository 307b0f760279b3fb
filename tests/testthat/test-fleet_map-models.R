only_on("jax")

test_in_full("items start from the session's Keras settings, and leave theirs behind", {
  expect_script(packages = c("keras3", "kerasfleet"), {
    config_set_dtype_policy("mixed_float16")
    config_set_image_data_format("channels_first")
    config_set_epsilon(1e-4)
    look <- function(i) {
      model <- keras_model_sequential(c(3, 8, 8)) |> layer_conv_2d(4, 3)
      seen <- list(model$layers[[1]]$compute_dtype, count_params(model), config_epsilon())
      seen <- c(seen, config_floatx(), config_max_epochs(), names(get_custom_objects()))
      if (i > 0) {
        config_set_floatx("float64")
        config_set_dtype_policy("float64")
        config_set_image_data_format("channels_last")
        config_set_max_epochs(3)
        register_keras_serializable(function(x) x, "left")
      }
      seen
    }
    expect_identical(fleet_map(1:2, look, checkpoint = "kept"), rep(lapply(0, look), 2))

    in_loader <- function(i, epoch) list(config_epsilon())
    expect_identical(
      local_loaders(in_loader, workers = 1)(),
      local_loaders(in_loader, workers = 0)()
    )

    # Only the message is wanted, so the items are not run again.
    config_set_epsilon(1e-5)
    said <- tryCatch(fleet_map(1:2, look, checkpoint = "kept"), message = conditionMessage)
    expect_match(said, "has changed: Keras's setting `epsilon`.", fixed = TRUE)
  })
})

test_that("a model comes back alive from anywhere, with its R code and the layers of `.setup`", {
  expect_script(packages = c("keras3", "kerasfleet"), {
    x <- numbers(8, 4)
    y <- numbers(8, 1)
    setup <- function() {
      list(layer_triple = Layer("Triple", call = function(x) x * 3))
    }
    build <- function(power) {
      model <- keras_model_sequential(4) |>
        layer_dense(3, activation = \(x) op_tanh(x) * power) |>
        layer_triple() |>
        layer_dense(1, activation = \(x) x - 1)
      rmse <- custom_metric("rmse", \(y, pred) op_sqrt(op_mean(op_square(y - pred))))
      compile(model, "sgd", \(y, pred) op_abs(y - pred)^power, metrics = list(rmse))
    }
    hold <- function(model) function() model
    work <- function(i) {
      model <- build(i + 1)
      fit_distributed(model, x, y, epochs = 2, verbose = 0)
      Sys.sleep(0.5)
      own <- keras_model_sequential(2) |> Layer("Unknown", call = function(x) x)()
      list(
        score = evaluate(model, x, y, verbose = 0),
        places = list(
          model,
          hold(model),
          list2env(list(model = model)),
          structure(1, model = model)
        ),
        unloadable = list(own, local(function() own))
      )
    }
    options(cli.dynamic = TRUE)
    shown <- character()
    heard <- hearing(withCallingHandlers(
      fleet_map(1, work, .setup = setup),
      cliMessage = function(condition) shown <<- c(shown, conditionMessage(condition))
    ))
    expect_match(toString(shown), "item 1: epoch 2/2")
    result <- heard$value[[1]]
    places <- result$places
    models <- list(places[[1]], places[[2]](), places[[3]]$model, attr(places[[4]], "model"))
    expect_length(unique(lapply(models, reticulate::py_id)), 1)
    expect_named(result$score, c("loss", "rmse"))
    expect_equal(evaluate(models[[2]], x, y, verbose = 0), result$score, tolerance = 1e-6)
    expect_identical(steps_taken(models[[3]]), 2L)
    expect_identical(dim(as.array(models[[4]](op_array(x, "float32")))), c(8L, 1L))

    expect_match(heard$said[["kerasfleet_warning_model"]], "item 1 cannot be loaded")
    expect_identical(result$unloadable[[2]](), result$unloadable[[1]])
    known <- list(Layer("Unknown", call = function(x) x))
    expect_length(load_model(result$unloadable[[1]], custom_objects = known)$layers, 1)

    layer_here <- known[[1]]
    expect_error(
      fleet_map(1, \(i) layer_here(), devices = 1),
      "`layer_here` holds a Keras class.*`.setup`",
      class = "kerasfleet_error_variable"
    )
  })
})

test_in_full("Keras is seeded and set up even if nothing shows that an item will use it", {
  expect_script({
    draw <- function(i) c(as.array(asNamespace(paste0("keras", 3))$random_normal(2L)))
    results <- lapply(1:2, \(devices) fleet_map(1:3, draw, devices = devices, seed = 1))
    expect_identical(results[[2]], results[[1]])
    expect_length(unique(results[[1]]), 3)
    expect_null(reticulate::import("sys")$modules[["keras"]])
  })
})

test_in_full("a model computes as it did in its item and keeps its names, or else is not loaded", {
  expect_script(packages = c("keras3", "kerasfleet"), {
    x <- as.data.frame(numbers(8, 4))
    y <- factor(rep(c("a", "b"), 4))
    slope <- 5
    setup <- \() list(layer_sloped = Layer("Sloped", call = \(x) x * slope))
    work <- function(value) {
      slope <<- value
      model <- keras_model_sequential(4) |> layer_dense(1, activation = \(x) x * slope)
      fit_here(compile(model, "sgd", "mse"), x, y, devices = 1, verbose = 0)
      scores <- evaluate_distributed(model, x, y, verbose = 0)
      list(model, scores, keras_model_sequential(4) |> layer_sloped())
    }
    heard <- hearing(fleet_map(0.5, work, .setup = setup))
    result <- heard$value[[1]]
    scores <- evaluate_distributed(result[[1]], rev(x), stats::relevel(y, "b"), verbose = 0)
    expect_equal(scores, result[[2]])
    expect_type(result[[3]], "raw")
    expect_match(heard$said[["kerasfleet_warning_model"]], "computes something else")
  })
})
