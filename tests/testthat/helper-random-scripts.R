# Random scripts with a checkpoint, each made from a seed. `tick()` is called in the parts of a
# script where it may be broken off.

script_callbacks <- list(
  warm_up = function() {
    keras3::Callback(
      "WarmUp",
      initialize = function() self$seen <- 0,
      on_epoch_begin = function(epoch, logs = NULL) {
        self$seen <- self$seen + 1
        self$model$optimizer$learning_rate <- 0.01 * self$seen
      }
    )()
  },
  cyclic = function() {
    keras3::Callback(
      "Cyclic",
      private = list(begun = 0L, losses = NULL),
      on_train_batch_begin = function(batch, logs = NULL) {
        private$begun <- private$begun + 1L
        rate <- 0.01 * (1 + private$begun %% 3) / (1 + length(private$losses) / 9)
        self$model$optimizer$learning_rate <- rate
      },
      on_train_batch_end = \(batch, logs) private$losses <- c(private$losses, last = logs$loss)
    )()
  },
  averaging = function() {
    keras3::Callback(
      "Averaging",
      on_train_begin = function(logs = NULL) self$sums <- list(0),
      on_epoch_end = function(epoch, logs) {
        self$sums <- Map(`+`, keras3::get_weights(self$model), self$sums)
      },
      on_train_end = \(logs) keras3::set_weights(self$model, lapply(self$sums, `/`, 3))
    )()
  },
  drawing = \() keras3::callback_learning_rate_scheduler(\(epoch, rate) stats::runif(1, 0, 0.05)),
  drawing_often = function() {
    keras3::Callback("Drawing", on_train_batch_end = function(batch, logs = NULL) {
      self$model$optimizer$learning_rate <- stats::runif(1, 0, 0.05)
    })()
  },
  counting = function() {
    calls <- 0
    keras3::callback_learning_rate_scheduler(\(epoch, rate) 0.05 / (calls <<- calls + 1))
  },
  early = \() keras3::callback_early_stopping("loss", 9, 2, restore_best_weights = TRUE),
  plateau = \() keras3::callback_reduce_lr_on_plateau("loss", 0.5, 1, min_delta = 9),
  swap = \() keras3::callback_swap_ema_weights(swap_on_epoch = TRUE)
)

# Each gets the batch's `x`, and a layer that adds noise.
script_preprocessing <- list(
  none = NULL,
  layer = \(x, noise) noise(x, training = TRUE),
  r = \(x, noise) x * stats::runif(1, 0.5, 1),
  python = \(x, noise) x * (0.5 + reticulate::import("random")$random() / 2)
)

script_sources <- c(
  c("arrays", "batch_source", "counting", "random", "reshuffling", "ending", "reset", "dataset")
)

# The parts of a model that are R code. Each gets its number in another way.
script_code <- list(
  layer = \(k) keras3::Layer("Own", call = \(x) x * k)(),
  activation = \(...) \(x) keras3::op_tanh(x * ..1),
  loss = function(k) {
    k <- keras3::op_convert_to_tensor(k, "float32")
    \(y, pred) keras3::op_square(y - pred) * k
  },
  regularizer = function(k) {
    settings <- list2env(list(k = k))
    \(weight) keras3::op_sum(keras3::op_square(weight)) * settings$k / 100
  },
  constraint = \(k) keras3::Constraint("Own", call = \(w) keras3::op_clip(w, -k, k))(),
  metric = \(k) keras3::custom_metric("own", \(y, pred) keras3::op_abs(y - k * pred)),
  schedule = function(k) {
    keras3::new_learning_rate_schedule_class("Own", call = \(step) {
      0.02 / (k + keras3::op_cast(step, "float32"))
    })()
  },
  train_step = function(k) {
    as_step(function(model, data) {
      pred <- \() model(data[[1]], training = TRUE)
      list(loss = descend(model, \() k * keras3::op_mean(keras3::op_square(data[[2]] - pred()))))
    })
  }
)

random_script <- function(seed) {
  pick <- function(choices, n = 1) choices[sample.int(length(choices), n)]
  withr::with_seed(seed, {
    script <- list(
      source = pick(script_sources),
      validation = pick(c("none", "arrays", "counting", "random")),
      preprocessing = pick(c("none", names(script_preprocessing))),
      callbacks = pick(names(script_callbacks), pick(0:2)),
      code = pick(names(script_code), pick(1:2)),
      devices = pick(1:2),
      random_seed = 1,
      seed = seed,
      sign = 1,
      rate = 0.02,
      decay = 0.01,
      dropout = 0.2,
      penalty = 0.01,
      scale = 1,
      first_weights = pick(0:1),
      rows = 4,
      steps = 4,
      epochs = 3
    )
    if ("schedule" %in% script$code) {
      script$callbacks <- intersect(script$callbacks, c("averaging", "early", "swap"))
    }
    if ("train_step" %in% script$code) {
      # It updates no metric, which fit() would refuse too.
      script$code <- setdiff(script$code, "metric")
    }
    script[script$code] <- 0.5
    in_code <- script$source %in% setdiff(script_sources, c("arrays", "dataset"))
    script$place <- pick(c("epoch", "batch", if (in_code) c("source", "source")))
    script$at <- pick(switch(script$place, epoch = 2:5, batch = 3:20, source = 4:11))
    script$way <- pick(c("error", "error", "interrupt", "kill"))
    script
  })
}

script_model <- function(script) {
  prepare <- script_preprocessing[[script$preprocessing]]
  noise <- keras3::layer_gaussian_noise(stddev = 0.3)
  own <- Map(\(make, k) make(k), script_code[script$code], script[script$code])
  methods <- list(
    preprocess_samples = if (!is.null(prepare)) {
      function(x, y = NULL, sample_weight = NULL) {
        reticulate::tuple(prepare(keras3::op_cast(x, "float32"), noise), y)
      }
    },
    train_step = own$train_step
  )
  methods <- Filter(Negate(is.null), methods)
  new_model <- if (length(methods)) keras3::Model("Task", public = methods) else keras3::keras_model
  input <- keras3::keras_input(4)
  output <- keras3::layer_dense(
    (own$layer %||% identity)(input * script$scale),
    5,
    activation = own$activation %||% "tanh",
    kernel_regularizer = own$regularizer,
    kernel_constraint = own$constraint
  ) |>
    keras3::layer_dropout(script$dropout) |>
    keras3::layer_dense(1, kernel_regularizer = keras3::regularizer_l2(script$penalty))
  model <- new_model(input, output)
  if (script$first_weights) {
    keras3::set_weights(
      model,
      lapply(keras3::get_weights(model), \(weight) {
        numbers(dim(weight), from = script$first_weights)
      })
    )
  }
  averages <- "swap" %in% script$callbacks
  optimizer <- keras3::optimizer_adam_w(
    own$schedule %||% script$rate,
    script$decay,
    use_ema = averages,
    ema_momentum = 0.7
  )
  keras3::compile(model, optimizer, own$loss %||% "mse", metrics = own$metric)
  model
}

# The arguments that give a fit its data, and any callback that this needs.
script_data <- function(script, kind, tick) {
  sign <- script$sign
  batch <- \(i) list(numbers(4, 4, from = 20 * i), sign * numbers(4, 1, from = i))
  whole <- joined(lapply(1:4, batch))
  i <- 0
  counting <- function() {
    tick("source")
    batch(i <<- i + 1)
  }
  with_steps <- \(x, ...) list(x = x, steps = script$steps, ...)
  switch(
    kind,
    arrays = list(x = whole[[1]], y = whole[[2]], rows = script$rows),
    batch_source = list(
      x = batch_source(n = 4, function(i, epoch) {
        tick("source")
        lapply(batch(i), `+`, stats::rnorm(1))
      })
    ),
    counting = with_steps(counting),
    random = with_steps(\() lapply(counting(), `+`, stats::rnorm(1))),
    reshuffling = with_steps(local({
      order <- NULL
      function() {
        tick("source")
        if (!length(order)) {
          order <<- sample(7)
        }
        on.exit(order <<- order[-1])
        batch(order[[1]])
      }
    })),
    ending = list(x = function() {
      batch <- counting()
      if (i %% 5) batch
    }),
    reset = with_steps(
      function() if (i < 4) counting() else stop("It was not set back."),
      callback = keras3::callback_lambda(on_epoch_begin = \(epoch, logs) i <<- 0)
    ),
    dataset = list(
      x = if (on_jax()) {
        replaying(lapply(1:4, batch))
      } else {
        tfdatasets::tensor_slices_dataset(reticulate::tuple(whole)) |>
          tfdatasets::dataset_shuffle(
            16,
            seed = 1,
            reshuffle_each_iteration = script$seed %% 3 > 0
          ) |>
          tfdatasets::dataset_batch(4)
      }
    )
  )
}

break_off <- function(way) {
  switch(
    way,
    error = stop("broken off"),
    interrupt = tools::pskill(Sys.getpid(), tools::SIGINT),
    kill = tools::pskill(Sys.getpid(), tools::SIGKILL)
  )
}

# Runs the script from its first line, and returns all that it has made.
run_script <- function(script, folder, breaks = FALSE) {
  keras3::set_random_seed(script$random_seed)
  # What breaks a script off is no part of it, so it lies where no generator or callback names it.
  ticks <- 0
  withr::local_options(kerasfleet.tick = function(place) {
    if (breaks && place == script$place && (ticks <<- ticks + 1) == script$at) {
      break_off(script$way)
    }
    NULL
  })
  tick <- \(place) getOption("kerasfleet.tick")(place)
  model <- script_model(script)
  training <- script_data(script, script$source, tick)
  validation <- script_data(script, script$validation, tick)
  ticking <- \(place) \(i, logs) tick(place)
  breaker <- switch(
    script$place,
    epoch = keras3::callback_lambda(ticking("epoch"), ticking("epoch")),
    batch = keras3::callback_lambda(
      on_train_batch_begin = ticking("batch"),
      on_train_batch_end = ticking("batch")
    )
  )
  callbacks <- lapply(script_callbacks[script$callbacks], \(make) make())
  fit_here(
    model,
    training$x,
    training$y,
    batch_size = training$rows,
    steps_per_epoch = training$steps,
    validation_data = if (is.null(validation$y)) validation$x else list(validation$x, validation$y),
    validation_steps = if (!is.null(validation$steps)) 2,
    callbacks = append(callbacks, list(breaker, training$callback), script$at %% 3),
    epochs = script$epochs,
    devices = script$devices,
    seed = script$seed,
    checkpoint = folder,
    verbose = 0,
    control = on_thread(on_interrupt = "return", checkpoint_every = 0.001)
  )
  c(result_of(model), next_draw = stats::runif(1))
}

# The changes of one thing that a script can have.
script_changes <- function(script) {
  c(
    list(seed = 99, decay = 0.3, dropout = 0.5, penalty = 0.2, scale = 2, first_weights = 2),
    list(random_seed = 2, epochs = 2, sign = -1, sign = -1),
    rep(lapply(script[script$code], \(k) 0.3), 6 / length(script$code)),
    if (!"schedule" %in% script$code) list(rate = 0.05),
    if (!"swap" %in% script$callbacks) list(epochs = 4),
    if (script$first_weights) list(first_weights = 0),
    if (script$source == "arrays") list(rows = 8),
    if (script$source %in% c("counting", "random", "reshuffling", "reset")) list(steps = 3)
  )
}
