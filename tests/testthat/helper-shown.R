# Seeded small calls, whose layers, losses, metrics, steps and callbacks write down what they are
# shown. test-shown.R compares those notes under Keras's own methods and under ours.

shown_case <- function(seed) {
  pick <- function(choices) choices[[sample.int(length(choices), 1)]]
  some <- function(choices) choices[stats::runif(length(choices)) < 0.35]
  withr::with_seed(seed, {
    model <- pick(names(shown_models))
    source <- pick(c("arrays", "arrays", "arrays", "generator", "batch_source", "dataset", "keras"))
    job <- pick(c("fit", "fit", "fit", "evaluate", "predict"))
    is_whole <- source == "arrays"
    has_two_outputs <- model == "two_outputs"
    # On TensorFlow, Keras takes neither an unnamed list nor a NULL from a source of batches.
    forms <- shown_models[[model]]$forms
    forms <- if (is_whole) forms else setdiff(forms, c("frame", "without_b", if (!on_jax()) "list"))
    list(
      seed = seed,
      job = job,
      model = model,
      own = if (!startsWith(model, "sequential")) {
        some(c("step", "compute_loss", "compute_metrics"))
      },
      loss = pick(c("class", "function")),
      source = source,
      form = pick(forms),
      x_type = pick(c("double", "integer", "logical", if (is_whole) "factor")),
      y_type = pick(c("double", "integer", "logical", if (is_whole) "factor")),
      y_is_vector = pick(c(TRUE, FALSE)),
      weights = pick(c(
        c("none", "none"),
        if (!has_two_outputs) c("double", "integer", if (is_whole && job == "fit") "class")
      )),
      rows = pick(c(12, 12, 13, 14)),
      batch_size = pick(c(4, 6)),
      validation = pick(c("none", "data", if (is_whole) "split")),
      validation_freq = pick(c(1, 1, 2)),
      initial_epoch = pick(c(1, 1, 2)),
      batch_hooks = pick(c(TRUE, FALSE)),
      devices = pick(c(1, 1, 2, 3))
    )
  })
}

# The notes ------------------------------------------------------------------------------------

# A replica on TensorFlow has a share of the rows, so there the number of rows is left out.
new_notes <- function(case) {
  rlang::env(shown = character(), hooks = character(), has_rows = on_jax() || case$devices == 1)
}

# Steps are traced a different number of times, so each distinct note is kept once.
note_shown <- function(notes, who, ...) {
  notes$shown <- union(notes$shown, paste(who, describe_shown(list(...), notes$has_rows)))
}

describe_shown <- function(x, has_rows) {
  if (inherits(x, "python.builtin.object")) {
    sizes <- vapply(as.list(x$shape), \(size) if (is.null(size)) "any" else format(size), "")
    dtype <- keras3::keras$backend$standardize_dtype(x$dtype)
    sprintf("%s[%s]", dtype, toString(if (has_rows) sizes else sizes[-1]))
  } else if (is.list(x)) {
    parts <- vapply(x, describe_shown, "", has_rows)
    sprintf("(%s)", toString(paste0(rlang::names2(x), ":", parts)))
  } else {
    deparse1(x)
  }
}

note_hook <- function(notes, hook, callback, index, logs) {
  model <- callback$model
  built <- c(model$built, length(model$weights), model$optimizer$built)
  built <- c(built, length(model$optimizer$variables))
  shapes <- vapply(logs, \(value) toString(dim(as.array(unlist(list(value))))), "")
  shown <- c(
    hook,
    index,
    "built",
    built,
    "logs",
    names(logs),
    if (!"outputs" %in% names(logs)) shapes
  )
  notes$hooks <- c(notes$hooks, paste(shown, collapse = " "))
  NULL
}

# The parts that take notes --------------------------------------------------------------------
# Keras gives each method another environment, whose parent is the frame that made the class.

noting_layer <- function(notes, name) {
  new_layer <- keras3::Layer(
    "Noting",
    initialize = function(...) {
      super$initialize(...)
      self$supports_masking <- TRUE
    },
    call = function(x, mask = NULL, training = NULL) {
      note_shown(notes, name, x = x, mask = mask, training = training)
      keras3::op_cast(x, "float32")
    }
  )
  new_layer(name = name)
}

squared_errors <- function(y, pred) {
  (keras3::op_reshape(as_float(y), -1L) - keras3::op_reshape(pred, -1L))^2
}

noting_loss <- function(notes, kind) {
  errors <- function(y_true, y_pred) {
    note_shown(notes, "loss", y = y_true, pred = y_pred)
    squared_errors(y_true, y_pred)
  }
  if (kind == "function") {
    return(errors)
  }
  keras3::Loss("Noting", call = \(y_true, y_pred) errors(y_true, y_pred))()
}

noting_metric <- function(notes) {
  new_metric <- keras3::Metric(
    "Noting",
    initialize = function() {
      super$initialize(name = "noting")
      self$total <- self$add_weight(initializer = "zeros")
    },
    update_state = function(y_true, y_pred, sample_weight = NULL) {
      note_shown(notes, "metric", y = y_true, pred = y_pred, weights = sample_weight)
      self$total$assign_add(keras3::op_sum(squared_errors(y_true, y_pred)))
    },
    result = function() self$total + 0
  )
  new_metric()
}

noting_callback <- function(notes, batch_hooks) {
  hooks <- grep("^on_(epoch|train|test|predict)", names(formals(keras3::Callback)), value = TRUE)
  hooks <- hooks[batch_hooks | !grepl("batch", hooks)]
  methods <- lapply(rlang::set_names(hooks), function(hook) {
    if (grepl("batch|epoch", hook)) {
      rlang::inject(function(i, logs = NULL) note_hook(notes, !!hook, self, i, logs))
    } else {
      rlang::inject(function(logs = NULL) note_hook(notes, !!hook, self, NULL, logs))
    }
  })
  keras3::Callback("Noting", public = methods)()
}

# A class of models, with the methods that `own` names and any `others`. Each of the former takes
# notes, and then does what Keras's does.
noting_model <- function(notes, own, others) {
  step <- function(name) {
    if (on_jax()) {
      rlang::inject(function(state, data) {
        note_shown(notes, !!name, data)
        do.call(`$`, list(super, !!name))(state, as_tuple(data))
      })
    } else {
      rlang::inject(function(data) {
        note_shown(notes, !!name, data)
        do.call(`$`, list(super, !!name))(as_tuple(data))
      })
    }
  }
  methods <- list(
    step = lapply(rlang::set_names(c("train_step", "test_step")), step),
    compute_loss = list(
      compute_loss = function(x = NULL, y = NULL, y_pred = NULL, sample_weight = NULL, ...) {
        note_shown(notes, "compute_loss", x = x, y = y, pred = y_pred, weights = sample_weight)
        super$compute_loss(x, y, y_pred, sample_weight, ...)
      }
    ),
    compute_metrics = list(
      compute_metrics = function(x, y, y_pred, sample_weight = NULL) {
        note_shown(notes, "compute_metrics", x = x, y = y, pred = y_pred, weights = sample_weight)
        super$compute_metrics(x, y, y_pred, sample_weight)
      }
    )
  )
  keras3::Model("Noting", public = do.call(c, c(list(others), unname(methods[own]))))
}

as_tuple <- function(x) reticulate::import_builtins(convert = FALSE)$tuple(x)

# The models -----------------------------------------------------------------------------------
# `forms` are the ways in which a model's `x` may be given; see shown_x(). `make` takes the notes
# and a function that makes a model with the case's own methods.

two_inputs <- function(notes, new_model, named, optional = FALSE) {
  a <- keras3::keras_input(1, name = "a")
  b <- keras3::keras_input(1, name = "b", dtype = "int32", optional = optional)
  new_adder <- keras3::Layer("Adder", call = function(a, b = NULL) {
    note_shown(notes, "adder", a = a, b = b)
    if (is.null(b)) a else a + as_float(b)
  })
  inputs <- if (named) list(a = a, b = b) else list(a, b)
  new_model(inputs, keras3::layer_dense(new_adder()(a, b), 1))
}

shown_models <- list(
  sequential = list(forms = "matrix", make = function(notes, new_model) {
    keras3::keras_model_sequential(2) |> (noting_layer(notes, "first"))() |> keras3::layer_dense(1)
  }),
  sequential_unbuilt = list(forms = "matrix", make = function(notes, new_model) {
    layers <- list(noting_layer(notes, "first"), keras3::layer_dense(units = 1))
    keras3::keras_model_sequential(layers = layers)
  }),
  one_column = list(forms = c("vector", "column"), make = function(notes, new_model) {
    input <- keras3::keras_input(1)
    new_model(input, keras3::layer_dense(noting_layer(notes, "first")(input), 1))
  }),
  masked = list(forms = "matrix", make = function(notes, new_model) {
    input <- keras3::keras_input(list(NULL), dtype = "int32")
    embedded <- noting_layer(notes, "masked")(keras3::layer_embedding(
      input,
      4,
      2,
      mask_zero = TRUE
    ))
    new_model(input, keras3::layer_dense(keras3::layer_gru(embedded, 2), 1))
  }),
  named_inputs = list(forms = c("named", "frame"), make = function(notes, new_model) {
    two_inputs(notes, new_model, named = TRUE)
  }),
  listed_inputs = list(forms = c("list", "named", "frame"), make = function(notes, new_model) {
    two_inputs(notes, new_model, named = FALSE)
  }),
  optional_input = list(forms = c("named", "without_b"), make = function(notes, new_model) {
    two_inputs(notes, new_model, named = TRUE, optional = TRUE)
  }),
  two_outputs = list(forms = "matrix", make = function(notes, new_model) {
    input <- keras3::keras_input(2)
    heads <- lapply(c(up = "up", down = "down"), \(name) keras3::layer_dense(input, 1, name = name))
    new_model(input, heads)
  }),
  subclassed = list(
    forms = c("matrix", "vector", "list", "named", "frame", "nested"),
    make = function(notes, new_model) {
      new_model(
        methods = list(
          initialize = function() {
            super$initialize()
            self$top <- keras3::layer_dense(units = 1)
          },
          call = function(x, training = NULL) {
            note_shown(notes, "call", x = x, training = training)
            arrays <- lapply(unname(unlist(list(x))), function(array) {
              as_float(if (length(array$shape) == 1) keras3::op_expand_dims(array, -1) else array)
            })
            self$top(keras3::op_concatenate(arrays, axis = -1))
          }
        )
      )
    }
  )
)

shown_model <- function(case, notes) {
  keras3::set_random_seed(case$seed)
  new_model <- function(..., methods = list()) {
    noting_model(notes, case$own, methods)(...)
  }
  model <- shown_models[[case$model]]$make(notes, new_model)
  notes$shown <- character() # Those of building a model are the same under both.
  metrics <- list(noting_metric(notes))
  keras3::compile(
    model,
    optimizer = keras3::optimizer_sgd(0.02, momentum = 0.5),
    loss = noting_loss(notes, case$loss),
    weighted_metrics = if (case$model == "two_outputs") list(up = metrics) else metrics
  )
  model
}

# The data -------------------------------------------------------------------------------------

# A vector of whole numbers from 0 to 2, for some of the rows.
shown_column <- function(case, rows, type, from) {
  values <- round(2 * abs(sin((case$seed + from + rows)^2)))
  switch(
    type,
    double = values,
    integer = as.integer(values),
    logical = values > 0,
    factor = factor(c("low", "mid", "high")[values + 1], c("low", "mid", "high"))
  )
}

as_columns <- function(...) {
  first <- list(...)[[1]]
  structure(c(...), dim = c(length(first), ...length()))
}

shown_x <- function(case, rows) {
  a <- shown_column(case, rows, case$x_type, 10)
  b <- shown_column(case, rows, case$x_type, 20)
  switch(
    case$form,
    matrix = as_columns(a, b),
    vector = a,
    column = as_columns(a),
    list = list(as_columns(a), b),
    named = list(b = as_columns(b), a = a),
    without_b = list(a = as_columns(a), b = NULL),
    frame = data.frame(b = b, a = shown_column(case, rows, "double", 10)),
    nested = list(outer = list(b = b, a = a), also = as_columns(a, b))
  )
}

shown_arrays <- function(case, rows = seq_len(case$rows)) {
  y <- shown_column(case, rows, case$y_type, 30)
  y <- if (case$y_is_vector) y else as_columns(y)
  has_weights <- case$weights %in% c("double", "integer")
  arrays <- list(
    x = shown_x(case, rows),
    y = if (case$model == "two_outputs") list(up = y, down = y) else y,
    sample_weight = if (has_weights) shown_column(case, rows, case$weights, 40) + 1L
  )
  arrays[seq_len(if (case$job == "predict") 1 else 2 + has_weights)]
}

# As keras3 converts what an R generator returns.
as_numpy <- function(x) {
  if (is.list(x)) lapply(x, as_numpy) else reticulate::np_array(x, if (is.double(x)) "float32")
}

python_sources <- function() {
  code <- c(
    "import keras",
    "def generate(batches):",
    "    while True:",
    "        yield from batches",
    "class Batches(keras.utils.PyDataset):",
    "    def __init__(self, batches):",
    "        super().__init__()",
    "        self.batches = batches",
    "    def __len__(self): return len(self.batches)",
    "    def __getitem__(self, i): return self.batches[i]"
  )
  reticulate::py_run_string(paste(code, collapse = "\n"), local = TRUE, convert = FALSE)
}

# The arguments of a call. keras3 reads an R generator on a thread that outlives the fit, so
# Keras's own methods are given the same batches from a Python generator.
shown_arguments <- function(case, is_ours) {
  rows <- unname(split(seq_len(case$rows), (seq_len(case$rows) - 1) %/% case$batch_size))
  batches <- lapply(rows, \(rows) unname(shown_arrays(case, rows)))
  converted <- function() lapply(batches, \(batch) as_tuple(as_numpy(batch)))
  steps <- rlang::set_names(
    list(length(rows)),
    if (case$job == "fit") "steps_per_epoch" else "steps"
  )
  data <- switch(
    case$source,
    arrays = c(shown_arrays(case), batch_size = case$batch_size),
    keras = list(x = python_sources()$Batches(converted())),
    dataset = list(x = shown_dataset(case)),
    generator = ,
    batch_source = c(
      steps,
      x = list(
        if (!is_ours) {
          python_sources()$generate(converted())
        } else if (case$source == "generator") {
          cycling(batches)
        } else {
          batch_source(\(i, epoch) batches[[i]], length(batches))
        }
      )
    )
  )
  c(data, verbose = 0, if (case$job == "fit") shown_fit_arguments(case))
}

shown_dataset <- function(case) {
  with_tuples <- function(x) {
    if (!is.list(x)) {
      x
    } else if (is.null(names(x))) {
      as_tuple(x)
    } else {
      lapply(x, with_tuples)
    }
  }
  slices <- as_tuple(lapply(unname(as_numpy(shown_arrays(case))), with_tuples))
  tf_module()$data$Dataset$from_tensor_slices(slices)$batch(as.integer(case$batch_size))
}

shown_fit_arguments <- function(case) {
  arguments <- list(
    epochs = 2,
    shuffle = FALSE,
    initial_epoch = case$initial_epoch,
    validation_freq = case$validation_freq,
    validation_data = if (case$validation == "data") unname(shown_arrays(case, 21:28)),
    validation_split = if (case$validation == "split") 0.25,
    validation_batch_size = if (case$validation != "none") 4,
    class_weight = if (case$weights == "class") list("0" = 0.5, "1" = 1, "2" = 2)
  )
  Filter(Negate(is.null), arguments)
}

# Runs a case, and returns its notes and its numbers.
shown_under <- function(case, is_ours) {
  notes <- new_notes(case)
  model <- shown_model(case, notes)
  arguments <- shown_arguments(case, is_ours)
  arguments$callbacks <- list(noting_callback(notes, case$batch_hooks))
  if (is_ours) {
    arguments <- c(arguments, list(devices = case$devices, control = on_thread()))
  }
  result <- rlang::exec(paste0(case$job, if (is_ours) "_distributed"), model, !!!arguments)
  result <- if (case$job == "fit") result$metrics else result
  list(
    shown = sort(notes$shown),
    hooks = notes$hooks,
    numbers = c(unlist(result), flat_weights(model))
  )
}
