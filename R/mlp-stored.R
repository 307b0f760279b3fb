# The plain R object that kerasfleet_mlp() returns. Users store it, so its form has a version.
#
# Version 2 has:
# * `file`: the bytes of the model's .keras file, without its optimizer.
# * `rebuild`: for the user's own `model`, its `design` (see mlp-network.R), and a `probe`: some
#   rows `x`, and the model's outputs `y` for them. If there can be no `file`, it has the `weights`.
# * `predictors`, `outcomes`, `levels`: see mlp_data() and with_scaling().
# * `link`: see link_of().
# * `epochs`, and `shorter` from epoch_keeper(), or NULL if no shorter fit can be served.
# * `refits`: by their `epochs`, the weights of the shorter fits that had to be made apart.
# * `package`: this package's namespace, so that to read the fit registers its methods.
# * `history`, and for printing, the `settings` and the numbers of `rows` and of `parameters`.
#
# Version 1 lacks `refits`, `package` and the predictors' `time_unit`. Its design has a function
# and no parcel, and in place of a `link` it says whether the model `gives_logits`.
mlp_version <- 2L

new_mlp_fit <- function(network, design, settings, history, shorter, refits) {
  model <- network$model
  data <- network$data
  fit <- list(
    version = mlp_version,
    file = model_file(model, may_fail = design$is_own),
    predictors = data$predictors,
    outcomes = data$outcomes,
    levels = data$levels,
    link = network$link,
    epochs = settings$epochs,
    shorter = shorter,
    refits = refits,
    package = topenv(),
    history = history,
    settings = if (design$is_own) design$arguments else settings[names(settings) != "epochs"],
    rows = c(training = length(data$training), validation = length(data$validation)),
    parameters = model$count_params()
  )
  if (design$is_own) {
    design$build <- as_parcel(design$build)
    # These are not the user's rows, which a model that is handed on should not reveal.
    x <- matrix(seq_len(3 * ncol(data$x)) %% 2, 3)
    probe <- list(x = x, y = run_model(model, x))
    fit$rebuild <- list(design = design, probe = probe, weights = model$get_weights())
  } else {
    the$mlp <- list(key = rlang::hash(fit$file), model = model)
  }
  structure(fit, class = "kerasfleet_mlp")
}

model_file <- function(model, may_fail) {
  suspendInterrupts({
    model$optimizer <- NULL
    model$compiled <- FALSE
    path <- withr::local_tempfile(fileext = ".keras")
    rlang::try_fetch(
      {
        model$save(path)
        readBin(path, "raw", file.size(path))
      },
      error = function(error) if (!may_fail) rlang::zap()
    )
  })
}

as_mlp_fit <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  fit <- if (inherits(x, "model_fit")) x$fit else x
  if (!inherits(fit, "kerasfleet_mlp")) {
    abort_must_be(x, 'a fit of the engine "kerasfleet"', arg = arg, call = call)
  }
  if (!isTRUE(fit$version <= mlp_version)) {
    abort_network(
      c("The fit was stored by a later release of kerasfleet.", i = "Update kerasfleet."),
      call = call
    )
  }
  fit$link <- fit$link %||% if (fit$gives_logits) "softmax" else "identity"
  fit
}

#' @rdname kerasfleet_mlp
#' @param object A fit of this engine, from parsnip or `kerasfleet_mlp()`, or one row of the
#'   result of [fit_together()].
#' @export
extract_keras_model <- function(object) {
  if (is.data.frame(object)) {
    members <- members_of(object)
    if (length(members) > 1) {
      abort_argument(
        "{.arg object} has {length(members)} members. Give one, as in {.code fits[1, ]}."
      )
    }
    return(member_model(members[[1]], rlang::current_env()))
  }
  load_network(as_mlp_fit(object), rlang::current_env())
}

# The model that was used last is kept, since to load one takes far longer than to predict.
network_of <- function(fit, call) {
  check_not_forked(call = call)
  key <- rlang::hash(fit$file %||% fit$rebuild$weights)
  if (!identical(the$mlp$key, key)) {
    the$mlp <- list(key = key, model = load_network(fit, call))
  }
  the$mlp$model
}

load_network <- function(fit, call) {
  loaded <- tryCatch(
    suspendInterrupts({
      path <- withr::local_tempfile(fileext = ".keras")
      writeBin(fit$file, path)
      keras3::keras$saving$load_model(path, compile = FALSE, safe_mode = TRUE)
    }),
    error = identity
  )
  if (is.null(fit$rebuild)) {
    if (!is_keras_model(loaded)) {
      abort_network("The fit's Keras model cannot be loaded.", parent = loaded, call = call)
    }
    return(loaded)
  }
  if (is_keras_model(loaded) && passes_probe(loaded, fit$rebuild$probe)) {
    loaded
  } else {
    rebuilt(fit, call)
  }
}

rebuilt <- function(fit, call) {
  its <- fit$rebuild
  sizes <- lengths(list(fit$predictors$name, fit$outcomes$name))
  model <- keeping_random_stream(built_model(its$design, sizes[[1]], sizes[[2]], call))
  is_same <- tryCatch(
    {
      run_model(model, its$probe$x)
      model$set_weights(its$weights)
      passes_probe(model, its$probe)
    },
    error = function(error) FALSE
  )
  if (!is_same) {
    abort_network(
      c(
        "The function in {.arg model} no longer builds the network that was fitted.",
        i = "Define the global variables that it uses as they were, and use the same packages."
      ),
      call = call
    )
  }
  model
}

# The tolerance allows for another backend or device, and for half precision.
passes_probe <- function(model, probe) {
  found <- tryCatch(run_model(model, probe$x), error = do_nothing)
  isTRUE(all.equal(probe$y, found, tolerance = 0.02, scale = max(abs(probe$y), 1, na.rm = TRUE)))
}
