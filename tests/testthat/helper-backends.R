# The same files test both backends: `make test-r BACKEND=jax`.
on_jax <- function() Sys.getenv("KERAS_BACKEND") == "jax"

# Makes a `train_step` or `test_step` from `body(model, data)`, which changes variables in place.
# Model() gives each method another environment, so `body` is put into the code.
as_step <- function(body) {
  if (on_jax()) {
    rlang::inject(function(state, data) do.call(!!stateless_step, list(self, state, data, !!body)))
  } else {
    rlang::inject(function(data) do.call(!!body, list(self, data)))
  }
}

stateless_step <- function(model, state, data, body) {
  groups <- list(
    model$trainable_variables,
    model$non_trainable_variables,
    model$optimizer$variables,
    model$metrics_variables
  )[if (length(state) == 4) 1:4 else -3]
  groups <- lapply(groups, list_of)
  scope <- scope_with(unlist(groups), unlist(state))
  with(scope, logs <- body(model, data))
  new_state <- lapply(groups, lapply, scope$get_current_value)
  reticulate::tuple(logs, reticulate::tuple(new_state))
}

list_of <- function(variables) {
  if (is.list(variables)) variables else reticulate::iterate(variables, simplify = FALSE)
}

scope_with <- function(variables, values) {
  keras3::keras$StatelessScope(unname(Map(reticulate::tuple, variables, values)))
}

# Inside such a `body`: takes one step down the gradient of `objective()`, and returns its value.
descend <- function(model, objective) {
  if (!on_jax()) {
    tape <- reticulate::import("tensorflow")$GradientTape()
    with(tape, loss <- objective())
    weights <- model$trainable_weights # That call may have built the model.
    model$optimizer$apply(tape$gradient(loss, weights), weights)
    return(loss)
  }
  weights <- model$trainable_weights
  others <- list_of(model$non_trainable_variables)
  values_of <- function(variables) lapply(variables, function(variable) variable$value)
  pure <- function(values) {
    scope <- scope_with(c(weights, others), c(values, values_of(others)))
    with(scope, loss <- objective())
    reticulate::tuple(loss, lapply(others, scope$get_current_value))
  }
  result <- reticulate::import("jax")$value_and_grad(pure, has_aux = TRUE)(values_of(weights))
  Map(function(variable, value) variable$assign(value), others, result[[1]][[2]])
  model$optimizer$apply(result[[2]], weights)
  result[[1]][[1]]
}
