sample_on("tensorflow")

resumable <- function(folder, data = noisy_source(), ..., epochs = 3, model = fragile_model()) {
  fit_here(
    model,
    data,
    ...,
    epochs = epochs,
    validation_data = noisy_source(2),
    checkpoint = folder,
    seed = 1
  )
  result_of(model)
}

failing_at <- function(index, of_epoch) {
  noisy_source(before = \(i, epoch) if (i == index && epoch == of_epoch) stop("power cut"))
}

interrupted_fit <- function(folder, ...) {
  expect_error(resumable(folder, failing_at(4, 2), ...), class = "kerasfleet_error_generator")
}

contents <- function(folder) tools::md5sum(dir(folder, full.names = TRUE))

test_guarantee(
  "every batch once",
  "a batch_source() resumes in mid-epoch, bit for bit, with the callbacks' counters",
  {
    use_keras()
    folder <- withr::local_tempdir()
    callbacks <- function() {
      list(
        callback_reduce_lr_on_plateau(patience = 2, min_delta = 9),
        callback_early_stopping(patience = 3, min_delta = 9, restore_best_weights = TRUE)
      )
    }
    interrupted_fit(folder, epochs = 9, callbacks = callbacks())
    expect_message(
      resumed <- resumable(folder, epochs = 9, callbacks = callbacks()),
      "epoch 2, after 3 of its steps"
    )
    expect_equal(fit_report()[c("status", "steps")], list(status = "stopped", steps = 15))
    unbroken <- resumable(NULL, epochs = 9, callbacks = callbacks())
    expect_identical(resumed, unbroken)
    expect_message(loaded <- resumable(folder, epochs = 9, callbacks = callbacks()), "finished")
    expect_identical(loaded, unbroken)
    expect_message(longer <- resumable(folder, epochs = 12, callbacks = callbacks()), "`patience`")
    expect_identical(longer, unbroken)
  }
)

test_that("shuffled arrays resume bit for bit, from training and from validation", {
  use_keras()
  run <- function(folder, callbacks = NULL) {
    resumable(folder, numbers(45, 4), numbers(45, 1), batch_size = 8, callbacks = callbacks)
  }
  folder <- withr::local_tempdir()
  training <- callback_lambda(on_train_batch_end = \(i, logs) if (i == 3) stop("blown fuse"))
  expect_error(run(folder, training), "blown fuse", class = "kerasfleet_error_callback")
  expect_length(dir(folder, "^checkpoint-.*[.]zip$"), 1)
  validating <- Callback("Failing", on_test_batch_end = \(i, logs) stop("power cut"))
  expect_error(
    suppressMessages(run(folder, validating())),
    "power cut",
    class = "kerasfleet_error_callback"
  )
  expect_identical(suppressMessages(run(folder)), run(NULL))
})

test_in_full("a finished run is loaded, and a larger `epochs` continues it", {
  use_keras()
  folder <- withr::local_tempdir()
  first <- resumable(folder, epochs = 2)
  expect_message(again <- resumable(folder, failing_at(1, 1), epochs = 2), "finished")
  expect_identical(again, first)
  expect_equal(fit_report()$steps, 0)
  expect_identical(suppressMessages(resumable(folder)), resumable(NULL))
  expect_length(dir(folder), 2)
})

test_that("another number of devices is fine, and a generator goes on with what it yields", {
  use_keras()
  folder <- withr::local_tempdir()
  batches <- some_batches(c(7, 8, 1, 5, 6, 4))
  run <- function(data, devices) {
    model <- small_model()
    fit_here(model, data, steps_per_epoch = 6, checkpoint = folder, devices = devices)
    model
  }
  expect_error(run(replaying(c(batches[1:2], "broken")), 3), class = "kerasfleet_error_batch")
  messages <- capture_messages(model <- run(cycling(batches[3:6]), 2))
  expect_match(messages[[2]], "cannot be rewound")
  expect_same_weights(model, train_on_each(small_model(), batches))
})

test_that("a generator that starts again is passed over, and one that goes on loses no batch", {
  use_keras()
  batches <- some_batches(c(7, 8, 1, 5, 6, 4))
  counting <- function(broken_at = 0) {
    i <- 0
    function() {
      if (i + 1 == broken_at) {
        broken_at <<- 0
        stop("power cut")
      }
      batches[[i <<- i + 1]]
    }
  }
  for (starts_again in c(TRUE, FALSE)) {
    folder <- withr::local_tempdir()
    run <- function(data, model = small_model()) {
      fit_here(model, data, steps_per_epoch = 2, epochs = 3, checkpoint = folder)
      model
    }
    first <- counting(broken_at = 4)
    expect_error(run(first), "power cut")
    said <- capture_messages(model <- run(if (starts_again) counting() else first))
    expect_match(said[[2]], if (starts_again) "Passing over the batches of 3 steps" else "goes on")
    expect_same_weights(model, train_on_each(small_model(), batches))
  }
})

test_that("a damaged checkpoint is passed over, and another model's is left untouched", {
  use_keras()
  folder <- withr::local_tempdir()
  interrupted_fit(folder)
  before <- contents(folder)
  for (other in list(small_model(), small_model(\(x) layer_dense(x, 2), optimizer = "sgd"))) {
    expect_error(
      resumable(folder, model = other),
      "another model",
      class = "kerasfleet_error_checkpoint"
    )
  }
  expect_equal(contents(folder), before)

  writeBin(raw(100), names(before)[[2]])
  expect_warning(
    expect_message(resumed <- resumable(folder), "epoch 2, after 0"),
    "damaged",
    class = "kerasfleet_warning_checkpoint"
  )
  expect_identical(resumed, resumable(NULL))
})

# Reads a checkpoint of interrupted_fit() as the vignette says, and lets Keras train the rest.
continued_by_keras <- function(file) {
  numpy <- reticulate::import("numpy")
  stored <- numpy$load(file)
  withr::defer(stored$close())
  manifest <- reticulate::import("json")$loads(stored$zip$read("manifest.json"))
  model <- fragile_model()
  model$optimizer$build(model$trainable_weights)
  seeds <- list(model$layers[[4]]$seed_generator$state)
  groups <- list(model = model$weights, optimizer = model$optimizer$variables, other = seeds)
  for (group in names(groups)) {
    for (i in seq_along(groups[[group]])) {
      names <- grep(sprintf("^variables/%s/%d/", group, i - 1), stored$files, value = TRUE)
      copies <- lapply(names, \(name) stored$get(name))
      variable <- groups[[group]][[i]]
      mean <- Reduce(`+`, copies) / length(copies)
      variable$assign(op_cast(if (variable$ndim) mean else c(mean), variable$dtype))
    }
  }
  for (step in 10:18) {
    request <- list(
      name = "training",
      seed = 1,
      epoch = (step + 5) %/% 6,
      index = (step - 1) %% 6 + 1
    )
    set.seed(batch_planner(list(n = 6))(request)$seeds)
    train_on_each(model, list(noisy_source()$fn(request$index, request$epoch)))
  }
  c(result_of(model), first_loss = manifest$logs[[1]][[2]]$loss)
}

# Each fixture is the newest file that interrupted_fit() left under that format.
for (format in 1:4) {
  test_that(sprintf("a checkpoint of format %d opens whole", format), {
    use_keras()
    folder <- withr::local_tempdir()
    fixture <- test_path("fixtures", paste0("format-", format), "checkpoint-000002.zip")
    file.copy(fixture, folder)
    expect_message(resumed <- resumable(folder), "epoch 2, after 3 of its steps")
    expected <- continued_by_keras(fixture)
    expect_equal(resumed[c("weights", "slots")], expected[c("weights", "slots")], tolerance = 1e-4)
    expect_equal(resumed$metrics$loss[[1]], expected$first_loss)
  })
}

test_that("a checkpoint knows a loss in R by what it computes, and a data frame by its cells", {
  use_keras()
  folder <- withr::local_tempdir()
  power <- function(p) \(y, pred) op_abs(y - pred)^p
  frame <- as.data.frame(numbers(8, 4))
  run <- function(loss, x = frame) {
    fit_here(small_model(loss = loss), x, numbers(8, 1), checkpoint = folder, devices = 1)
  }
  run(power(2))
  for (other in list(power(3), \(y, pred) op_abs(y - pred))) {
    expect_error(run(other), "computes something else", class = "kerasfleet_error_checkpoint")
  }
  expect_error(run(power(2), frame[8:1, ]), "other values", class = "kerasfleet_error_checkpoint")
  expect_message(run(power(2), as.matrix(frame)), "finished")

  folder <- withr::local_tempdir()
  shaped_by <- function(fn) \(y, pred) fn(op_abs(y - pred), 2)
  run(shaped_by(`*`))
  expect_error(
    run(shaped_by(`^`)),
    "computes something else",
    class = "kerasfleet_error_checkpoint"
  )
  expect_message(run(shaped_by(`*`)), "finished")
})

# A script with the fit of resumable(), which calls the quoted function `before` for each batch.
start_resumable <- function(folder, before, frame = parent.frame()) {
  start_script(folder = folder, frame = frame, {
    fit_distributed(
      fragile_model(),
      noisy_source(before = !!before),
      epochs = 3,
      validation_data = noisy_source(2),
      devices = 2,
      seed = 1,
      checkpoint = "saved",
      control = fleet_control(checkpoint_every = 0.1)
    )
    cat("the next line\n")
  })
}

preemptible <- function(folder, pause, frame = parent.frame()) {
  before <- bquote(function(i, epoch) {
    if (epoch == 2 && i == 5) {
      Sys.sleep(0.3)
      cat("the moment\n")
    }
    if (epoch >= 2 && i >= 5) Sys.sleep(.(pause))
  })
  start_resumable(folder, before, frame)
}

# tests/python/ending/test_signals.py has every signal, to R alone and to its group.
signals <- list(c("TERM", "R", 600), c("USR1", "group", 1))
for (case in sampled(signals, if (on_jax()) 1 else 2)) {
  test_guarantee(
    "work is kept",
    sprintf("SIG%s to %s saves the work and ends the script", case[[1]], case[[2]]),
    {
      use_keras()
      folder <- withr::local_tempdir()
      script <- preemptible(folder, as.numeric(case[[3]]))
      script$await("the moment")
      trainer <- trainer_of(script$pid)
      saved <- file.path(folder, "saved")
      signal <- ps::signals()[[paste0("SIG", case[[1]])]]
      if (case[[3]] == 600) {
        expect_error(resumable(saved), "Another fit", class = "kerasfleet_error_checkpoint")
      }
      if (case[[2]] == "R") {
        script$process$signal(signal)
      } else {
        signal_group(script$pid, case[[1]])
      }

      expect_equal(script$finish(10), 128 + signal)
      expect_no_match(script$output(), "the next line")
      expect_true(has_ended(trainer))
      expect_setequal(dir(folder, all.files = TRUE, no.. = TRUE), c("log", "saved", "log.R"))
      expect_message(resumed <- resumable(saved), "epoch 2, after 4")
      expect_identical(resumed, resumable(NULL))
    }
  )
}

test_in_full("under nohup, a fit outlasts SIGHUP", {
  script <- start_script(prefix = "nohup", {
    hanging_up <- noisy_source(before = \(i, epoch) tools::pskill(Sys.getpid(), tools::SIGHUP))
    fit_here(small_model(), hanging_up, devices = 1)
    stopifnot(fit_report()$status == "completed")
  })
  expect_script_succeeds(script)
})

test_in_full("after a fit, R handles SIGUSR1 as it did before", {
  script <- start_script({
    fit_here(small_model(), cycling(), steps_per_epoch = 1, devices = 1)
    cat("the moment\n")
    Sys.sleep(60)
  })
  script$await("the moment")
  script$process$signal(ps::signals()$SIGUSR1)
  script$finish(20)
  expect_true(file.exists(file.path(script$folder, ".RData")))
})

test_that("a folder that fails is a warning, and an error only if it stays so to the end", {
  use_keras()
  folder <- file.path(withr::local_tempdir(), "saved")
  blocking <- function(until) {
    callback_lambda(on_epoch_begin = function(epoch, logs) {
      unlink(folder, recursive = TRUE)
      if (epoch < until) {
        file.create(folder)
      }
      NULL
    })
  }
  warned <- \(code) expect_warning(code, "in the way", class = "kerasfleet_warning_checkpoint")
  warned(first <- resumable(folder, callbacks = blocking(3)))
  expect_message(loaded <- resumable(folder), "finished")
  expect_identical(loaded, first)
  warned(expect_error(
    suppressMessages(resumable(folder, epochs = 4, callbacks = blocking(9))),
    "No checkpoint of this fit is there",
    class = "kerasfleet_error_checkpoint"
  ))
})

test_in_full("a path means the same folder in any locale", {
  use_keras()
  skip_on_os("windows")
  parent <- withr::local_tempdir()
  bytes <- c(charToRaw("j"), as.raw(c(0xc3, 0xb6)), charToRaw("rg"))
  spellings <- c(rawToChar(bytes), "j\u00f6rg", iconv("j\u00f6rg", "UTF-8", "latin1"))
  withr::local_dir(parent)
  withr::local_locale(LC_CTYPE = "C")
  resumable(spellings[[1]], epochs = 1)
  for (path in spellings) {
    expect_message(resumable(path, epochs = 1), "finished")
  }
  expect_equal(lapply(dir(parent), charToRaw), list(bytes))
})

test_that("a model whose preprocessor makes a noisy layer at its first call resumes exactly", {
  use_keras()
  preprocessor <- Layer(
    "Preprocessor",
    build = function(input_shape) self$packer <- layer_gaussian_noise(stddev = 1),
    call = function(x) self$packer(x, training = TRUE)
  )
  task <- Model(
    "Task",
    initialize = function() {
      super$initialize()
      self$dense <- layer_dense(units = 1)
      self$preprocessor <- preprocessor()
    },
    call = function(x) self$dense(x),
    preprocess_samples = \(x, y = NULL, sample_weight = NULL) tuple(self$preprocessor(x), y)
  )
  run <- function(folder, epochs) {
    set_random_seed(1)
    model <- compile(task(), "adam", "mse")
    suppressMessages(resumable(
      folder,
      cycling(),
      steps_per_epoch = 3,
      epochs = epochs,
      model = model
    ))
  }
  folder <- withr::local_tempdir()
  expect_identical(run(folder, 1), run(folder, 1))
  expect_identical(run(folder, 3), run(NULL, 3))
})

test_in_full("a batch_source() is compared where it repeats, and as the script has made it", {
  use_keras()
  run <- function(folder, fn, n = 3, ...) {
    fit_here(small_model(), batch_source(fn, n), checkpoint = folder, devices = 1, ...)
  }
  by <- \(last) \(i, epoch) list(numbers(4, 4) + stats::rnorm(1), numbers(4, 1) * last^(i == 3))
  folder <- withr::local_tempdir()
  run(folder, by(1))
  expect_error(run(folder, by(2)), "another batch 3", class = "kerasfleet_error_checkpoint")
  expect_error(run(folder, by(1), 4), "had 3 batches", class = "kerasfleet_error_checkpoint")
  expect_message(run(folder, by(1)), "finished")

  folder <- withr::local_tempdir()
  by_clock <- \(i, epoch) list(numbers(4, 4), numbers(4, 1) + as.numeric(Sys.time()) %% 1)
  run(folder, by_clock)
  expect_message(run(folder, by_clock), "finished")

  folder <- withr::local_tempdir()
  for (epochs in 1:2) {
    shift <- 0
    shifting <- callback_lambda(on_epoch_begin = \(epoch, logs) shift <<- epoch)
    shifted <- \(i, epoch) list(numbers(4, 4) + shift, numbers(4, 1))
    suppressMessages(run(folder, shifted, epochs = epochs, callbacks = shifting))
    expect_equal(fit_report()$steps, 3)
  }
})

test_that("a callback's private values come back with their types and attributes", {
  values <- list(
    NULL,
    c(a = 1.5, b = NA, c = NaN),
    factor(c("x", NA)),
    c("\u00e9", NA),
    list(),
    iris[1:2, ],
    matrix(c(TRUE, NA)),
    Sys.Date(),
    1i,
    as.raw(1),
    character()
  )
  expect_true(is_plain(values))
  expect_false(is_plain(list(1, structure(1, code = sum))))
  use_keras()
  json <- reticulate::import("json", convert = FALSE)
  plain <- reticulate::import_from_path("kerasfleet.resuming.plain", python_dir(), FALSE)
  text <- json$dumps(plain$to_json(as_parts(values), list()))
  parts <- reticulate::py_to_r(plain$from_json(json$loads(text), list()))
  expect_identical(from_parts(parts), values)
})

test_in_full("a session that is killed in mid-epoch resumes from its timed checkpoint", {
  use_keras()
  folder <- withr::local_tempdir()
  before <- quote(function(i, epoch) {
    if (epoch == 2) {
      Sys.sleep(0.5)
    }
    if (epoch == 2 && i == 6) tools::pskill(Sys.getpid(), tools::SIGKILL)
  })
  script <- start_resumable(folder, before)
  expect_equal(script$finish(), -9)
  expect_message(resumed <- resumable(file.path(folder, "saved")), "epoch 2, after [1-5] of")
  expect_identical(resumed, resumable(NULL))
})

test_in_full("in a cluster, the first worker's folder decides for all", {
  results <- results_of(start_cluster({
    run <- function(y = numbers(40, 1), rate = 0.1, ...) {
      model <- small_model(optimizer = optimizer_sgd(rate))
      outcome <- outcome_of(model, numbers(40, 4), y, checkpoint = paste0("saved", rank), ...)
      c(outcome, rate = as.numeric(model$optimizer$learning_rate))
    }
    stopper <- callback_lambda(on_train_batch_end = \(i, logs) stopifnot(i < 3))
    result$first <- run(batch_size = 4, callbacks = stopper)
    result$other <- run(y = -numbers(40, 1))
    result$resumed <- run(batch_size = 2, rate = 0.01)
  }))
  for (result in results) {
    expect_equal(result$other$class, "kerasfleet_error_checkpoint")
    expect_match(result$other$said, "other values")
    expect_equal(result$resumed$report$steps, (40 - 4 * result$first$report$steps) / 2)
    expect_equal(result$resumed$rate, 0.01, tolerance = 1e-6)
    expect_identical(result$resumed$state, results[[1]]$resumed$state)
  }
})

test_in_full("in a cluster, each worker's generator is passed over as far as it had got", {
  results <- results_of(start_cluster({
    run <- function(folder, broken_at = 0) {
      share <- replaying(some_batches(rank + seq_len(2 + rank)))
      draws <- 0
      batches <- \() if ((draws <<- draws + 1) == broken_at && rank == 2) stop("cut") else share()
      outcome_of(fragile_model(), batches, epochs = 3, seed = 1, checkpoint = folder)
    }
    run("saved", broken_at = 9)
    result <- list(resumed = run("saved"), unbroken = run(NULL))
  }))
  expect_equal(results[[1]]$resumed$report$steps, 5)
  expect_identical(results[[2]]$resumed$state, results[[1]]$unbroken$state)
})

test_that("a long fit's metrics are written out now and then, and whole at its end", {
  written <- list()
  local_mocked_bindings(update_view = function(state) {
    written[[length(written) + 1]] <<- state$metrics$loss
    NULL
  })
  display <- new_display(0, 1000, metrics_recorder(TRUE, 1000))
  for (epoch in 1:995) {
    display(list(what = "epoch", epoch = epoch, logs = list(loss = epoch)))
  }
  display(list(what = "done"))
  expect_lt(length(written), 500)
  expect_equal(written[[length(written)]], c(1:995, rep(NA, 5)))
})

test_in_full("a finished fit is loaded for its own generator, seeded or not, and for no other", {
  use_keras()
  x <- numbers(12, 4)
  makers <- list(
    generator = identity,
    dataset = generator_dataset,
    by_clock = \(next_batch) batch_source(n = 2, \(i, epoch) clocked(next_batch()))
  )
  clocked <- \(batch) lapply(batch, `+`, as.numeric(Sys.time()) %% 1 / 100)
  for (make in makers) {
    folder <- withr::local_tempdir()
    run <- function(y) {
      model <- small_model()
      set.seed(NULL)
      y <- op_convert_to_tensor(y)
      source <- make(function() {
        rows <- sample(12, 4)
        list(x[rows, ], as.array(y)[rows, , drop = FALSE])
      })
      fit_here(model, source, steps_per_epoch = 2, checkpoint = folder, devices = 1)
    }
    run(numbers(12, 1))
    expect_message(run(numbers(12, 1)), "finished")
    refusal <- 'not known to be its own.*resume = "always"'
    expect_error(run(-numbers(12, 1)), refusal, class = "kerasfleet_error_checkpoint")
  }
})

test_in_full("two phases that share a generator and a callback's variables are resumed", {
  use_keras()
  script <- function(folder, broken_at = 0) {
    model <- small_model()
    drawn <- 0
    level <- 1
    losses <- NULL
    tally <- new.env()
    tally$epochs <- 0
    batches <- function() {
      drawn <<- drawn + 1
      list(numbers(4, 4, from = drawn) * level + stats::rnorm(1), numbers(4, 1))
    }
    note <- \(loss) losses <<- c(losses, loss)
    noting <- callback_lambda(on_epoch_end = function(epoch, logs) {
      stopifnot((tally$epochs <- tally$epochs + 1) != broken_at)
      note(logs$loss)
      level <<- level + stats::runif(1)
    })
    for (phase in 1:2) {
      saved <- if (!is.null(folder)) file.path(folder, phase)
      fit_here(
        model,
        batches,
        steps_per_epoch = 3,
        epochs = 3,
        callbacks = noting,
        checkpoint = saved,
        seed = 1
      )
      compile(model, "sgd", "mae")
    }
    list(flat_weights(model), losses, tally$epochs, stats::runif(1))
  }
  folder <- withr::local_tempdir()
  expect_error(script(folder, broken_at = 6), class = "kerasfleet_error_callback")
  unbroken <- script(NULL)
  for (run in 1:2) {
    expect_identical(suppressMessages(script(folder)), unbroken)
  }
})

test_that("a checkpoint sets only the plain variables that a callback's code assigns", {
  count <- 0
  other <- 0
  action <- sum
  hook <- function() {
    count <<- count + other
    action <<- mean
  }
  access <- variables_access(variables_used(list(hook))$set)
  expect_named(access[[1]](), "count")
  access[[2]](lapply(list(count = 1, other = 1, action = 1), as_parts))
  expect_identical(list(count, other, action), list(1, 0, sum))
})

test_that("a finished fit is not loaded for another scheduler or another early stopping", {
  use_keras()
  folder <- withr::local_tempdir()
  run <- function(decay = 0.5, patience = 5, epochs = 2) {
    callbacks <- list(
      callback_learning_rate_scheduler(\(epoch, rate) rate * decay),
      callback_early_stopping("loss", min_delta = 0.01, patience = patience)
    )
    small_model() |>
      fit_here(
        numbers(12, 4),
        numbers(12, 1),
        epochs = epochs,
        callbacks = callbacks,
        checkpoint = folder,
        devices = 1
      )
  }
  run()
  expect_message(run(), "finished")
  expect_error(run(decay = 0.9), "callbacks that steer", class = "kerasfleet_error_checkpoint")
  expect_error(run(patience = 1), "patience = 1", class = "kerasfleet_error_checkpoint")
  expect_length(suppressMessages(run(decay = 0.9, epochs = 3))$metrics$loss, 3)
})
