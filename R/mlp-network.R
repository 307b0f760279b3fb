# Builds and compiles the Keras model of kerasfleet_mlp().

# A *design* says how to build the model: `build` is called with the numbers of inputs and outputs,
# and then `arguments`. It may be a parcel; see mlp-parcel.R.
# `given` names the `settings` that the user has chosen.
network_design <- function(model, settings, given, dots, call = caller_env()) {
  if (is.null(model)) {
    check_no_dots(dots, call = call)
    if (!length(settings$activation) %in% c(1, length(settings$hidden_units))) {
      abort_argument(
        "{.arg activation} must have one name, or one for each layer in {.arg hidden_units}.",
        call = call
      )
    }
    return(list(build = dense_layers, arguments = settings[shaping_settings], is_own = FALSE))
  }
  if (!rlang::is_closure(model) || is_keras_model(model) || length(formals(model)) < 2) {
    what <- "a function of the numbers of inputs and outputs"
    abort_must_be(model, what, call = call)
  }
  named <- formals(model)[-(1:2)]
  named <- named[names(named) != "..."]
  unused <- setdiff(c(intersect(given, shaping_settings), rlang::names2(dots)), names(named))
  if (length(unused)) {
    abort_argument(
      c(
        "{.arg {unused}} would have no effect, since {.arg model} has no such argument{?s}.",
        i = "Add {cli::qty(unused)}{?it/them} to the function's arguments, after the first two."
      ),
      call = call
    )
  }
  needed <- names(Filter(rlang::is_missing, named))
  absent <- setdiff(needed, c(names(settings), names(dots)))
  if (length(absent)) {
    abort_argument(
      c("{.arg model} needs {.arg {absent}}.", i = "Give a value in {.fn set_engine}."),
      call = call
    )
  }
  passed <- intersect(names(settings), c(needed, intersect(given, names(named))))
  list(build = model, arguments = c(settings[passed], dots), is_own = TRUE)
}

shaping_settings <- c("hidden_units", "penalty", "dropout", "activation")

dense_layers <- function(inputs, outputs, hidden_units, penalty, dropout, activation) {
  layers <- keras3::keras$layers
  dense <- function(units, ...) {
    regularizer <- if (penalty > 0) keras3::keras$regularizers$L2(penalty)
    layers$Dense(units, kernel_initializer = "zeros", kernel_regularizer = regularizer, ...)
  }
  hidden <- Map(hidden_units, activation, f = function(units, activation) {
    c(list(dense(units, activation = activation)), if (dropout > 0) list(layers$Dropout(dropout)))
  })
  input <- layers$Input(list(inputs))
  last <- dense(outputs, dtype = "float32")
  model <- keras3::keras$Sequential(c(list(input), unlist(hidden), list(last)))
  model$set_weights(first_weights(c(inputs, hidden_units, outputs)))
  model
}

# A kernel and a bias between each two `sizes`, drawn as Keras would. R draws them, since JAX would
# compile its generator for each shape.
first_weights <- function(sizes) {
  layers <- Map(utils::head(sizes, -1), sizes[-1], f = function(from, to) {
    limit <- sqrt(6 / (from + to))
    list(matrix(stats::runif(from * to, -limit, limit), from), array(0, to))
  })
  unlist(layers, recursive = FALSE)
}

# Keras's names for activations. dials leaves the underscore out of some, as in "hardtanh".
as_activations <- function(x, call) {
  known <- setdiff(names(keras3::keras$activations), c("get", "serialize", "deserialize", "glu"))
  known <- setdiff(known, "threshold") # It needs arguments, and "glu" halves the layer.
  found <- known[match(gsub("_", "", tolower(x)), gsub("_", "", known))]
  for (name in x[is.na(found)]) {
    as_choice(name, known, arg = "activation", call = call)
  }
  found
}

# Returns the compiled `model`, and the `data` with the scaling that suits it. Also returns the
# `link` that turns its outputs into predictions, whether it `takes_labels` rather than a column for
# each class, and whether it `takes_spare_rows`; see keras_arrays().
new_network <- function(design, data, settings, has_rate, normalize, seed, call = caller_env()) {
  suspendInterrupts(keras3::keras$utils$set_random_seed(seed))
  model <- built_model(design, ncol(data$x), ncol(data$y), call)
  has_classes <- !is.null(data$levels)
  loss <- if (isTRUE(model$compiled)) core()$loss_of(model)
  link <- if (has_classes) "softmax" else "identity"
  is_harmless <- c(x = TRUE, y = TRUE)
  if (design$is_own) {
    first_outputs(model, data, call)
    ends <- suspendInterrupts(core()$dense_ends(model))
    has_no_unit <- is.null(loss) || grepl(losses_without_unit, loss, ignore.case = TRUE)
    is_harmless <- c(x = ends$inputs, y = ends$outputs && has_no_unit)
  }
  data <- with_scaling(
    data,
    if (is.null(normalize)) is_harmless else c(x = normalize, y = normalize)
  )
  if (design$is_own && has_classes) {
    first <- first_outputs(model, data, call)
    link <- link_of(first, ends$linear, loss)
  }
  suspendInterrupts({
    if (is.null(loss)) {
      losses <- keras3::keras$losses
      model$compile(
        optimizer = keras3::keras$optimizers$Adam(settings$learn_rate),
        loss = if (!has_classes) {
          "mse"
        } else if (link == "identity" && !are_shares(first)) {
          losses$BinaryCrossentropy()
        } else {
          losses$CategoricalCrossentropy(from_logits = link == "softmax")
        }
      )
    } else if (has_rate && is.null(design$arguments[["learn_rate"]])) {
      set_learning_rate(model, settings$learn_rate, call)
    }
  })
  list(
    model = model,
    data = data,
    link = link,
    takes_labels = has_classes && any(grepl("sparse_?categorical", loss, ignore.case = TRUE)),
    takes_spare_rows = !design$is_own
  )
}

# Their best prediction is the same in any unit of the outcome.
losses_without_unit <- "^mean_?(squared|absolute)_?error"

# How a classifier's outputs become probabilities: by a "softmax", by a "sigmoid" each, or as the
# "identity". `first` has some outputs of the untrained model, and `loss` is from the core, or NULL.
link_of <- function(first, ends_linear, loss) {
  has <- \(pattern) any(grepl(pattern, loss, ignore.case = TRUE))
  if (has("from_logits = True")) {
    return(if (has("^binary")) "sigmoid" else "softmax")
  }
  is_bounded <- !ends_linear && isTRUE(all(first >= 0 & first <= 1) && any(first > 0))
  if (is_bounded || has(losses_without_unit) || has("^[a-z_]*crossentropy")) {
    "identity"
  } else {
    "softmax"
  }
}

are_shares <- function(outputs) all(abs(rowSums(outputs) - 1) < 0.02)

built_model <- function(design, inputs, outputs, call) {
  arguments <- c(list(inputs, outputs), design$arguments)
  if (!design$is_own) {
    arguments$activation <- as_activations(arguments$activation, call)
    return(suspendInterrupts(do.call(design$build, arguments)))
  }
  build <- if (is.raw(design$build)) unserialize(design$build) else design$build
  model <- rlang::try_fetch(rlang::exec(build, !!!arguments), error = function(error) {
    abort_network("The function in {.arg model} failed.", parent = error, call = call)
  })
  if (!is_keras_model(model)) {
    abort_network(
      "{.arg model} must return a Keras model, not {.obj_type_friendly {model}}.",
      call = call
    )
  }
  model
}

# What the untrained model gives for a few rows. This also builds it.
first_outputs <- function(model, data, call) {
  x <- unname(data$x[utils::head(unique(data$training), 8), , drop = FALSE])
  found <- rlang::try_fetch(run_model(model, x), error = function(error) {
    text <- "The result of {.arg model} does not turn {ncol(x)} input{?s} into a matrix of outputs."
    abort_network(text, parent = error, call = call)
  })
  if (!identical(dim(found), c(nrow(x), ncol(data$y)))) {
    abort_network(
      c(
        "The result of {.arg model} must have {ncol(data$y)} output{?s} for each row.",
        x = "It has {paste(dim(found)[-1], collapse = ' by ')}.",
        i = "The function's second argument is the number of units for the last layer."
      ),
      call = call
    )
  }
  found
}

set_learning_rate <- function(model, rate, call) {
  rlang::try_fetch(model$optimizer$learning_rate <- rate, error = function(error) {
    text <- c(
      "{.arg learn_rate} cannot be set in the optimizer that {.arg model} has compiled.",
      i = "Add {.arg learn_rate} to the function's arguments, and use it there."
    )
    abort_network(text, parent = error, call = call)
  })
}

# The model's outputs for a matrix, worked out in the session. To compile mostly takes longer.
run_model <- function(model, x, compile = FALSE) {
  if (compile) {
    return(suspendInterrupts(model$predict_on_batch(x)))
  }
  ops <- keras3::keras$ops
  suspendInterrupts({
    outputs <- model(ops$convert_to_tensor(x, dtype = model$variable_dtype), training = FALSE)
    ops$convert_to_numpy(outputs)
  })
}

abort_network <- function(message, ..., call, env = caller_env()) {
  cli::cli_abort(message, ..., class = error_class("model"), call = call, .envir = env)
}
