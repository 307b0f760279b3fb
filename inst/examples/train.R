# A fit that can be ended at any moment and run again. See train.sbatch.
library(keras3)
library(kerasfleet)
set_random_seed(1)

model <- keras_model_sequential(10) |>
  layer_dense(32, activation = "relu") |>
  layer_dropout(0.1) |>
  layer_dense(1)
model |> compile(optimizer = "adam", loss = "mse")

batches <- batch_source(n = 50, function(i, epoch) {
  Sys.sleep(0.02) # stands for reading a file
  x <- matrix(rnorm(320), 32)
  list(x, rowSums(sin(x)))
})

model |> fit_distributed(batches, epochs = 4, checkpoint = "checkpoints", seed = 1)

# Reached only by a fit that has finished.
if (fleet_rank() == 1) {
  save_model(model, "model.keras", overwrite = TRUE)
}
