slope <- function(x, y) {
  model <- keras3::layer_dense(keras3::keras_model_sequential(1), 1)
  keras3::compile(model, optimizer = keras3::optimizer_sgd(0.3), loss = "mse")
  kerasfleet::fit_distributed(model, function() list(x, y), steps_per_epoch = 100)
  keras3::get_weights(model)[[1]][[1]]
}
