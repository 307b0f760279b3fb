# Forecasts the monthly sunspot number twelve months ahead, on every GPU or on two CPU replicas.
# Usage: Rscript sunspots.R [plot.png]
library(keras3)
library(kerasfleet)
set_random_seed(1)

spots <- sqrt(as.numeric(datasets::sunspot.month)) / 10
years <- as.numeric(time(datasets::sunspot.month))
lookback <- 132 # one solar cycle
horizon <- 12

# Each month is named by its index, and forecast from a window that ends a year before it.
months <- seq(lookback + horizon, length(spots))
training <- months[years[months] < 1930]
validation <- months[years[months] >= 1930 & years[months] < 1960]
held_out <- months[years[months] >= 1960]

windows <- function(targets) {
  t(vapply(targets, \(month) spots[month - horizon - (lookback - 1):0], numeric(lookback)))
}

window_generator <- function(targets, size) {
  function() {
    chosen <- sample(targets, size)
    list(windows(chosen), spots[chosen])
  }
}

# A loss in R: quadratic for small errors, and linear for large ones.
smooth_absolute_error <- function(y_true, y_pred) {
  op_sqrt(op_square(y_true - y_pred) + 0.01)
}

model <- keras_model_sequential(lookback) |>
  layer_dense(64, activation = "relu", kernel_regularizer = regularizer_l2(1e-3)) |>
  layer_dense(1)
model |> compile(optimizer = optimizer_adam(5e-4), loss = smooth_absolute_error)

gpus <- if (config_backend() == "jax") {
  Filter(\(device) device$platform == "gpu", reticulate::import("jax")$devices())
} else {
  reticulate::import("tensorflow")$config$get_visible_devices("GPU")
}
model |>
  fit_distributed(
    window_generator(training, 64),
    steps_per_epoch = 200,
    epochs = 8,
    validation_data = window_generator(validation, 128),
    validation_steps = 5,
    devices = if (length(gpus)) length(gpus) else 2,
    seed = 1
  )

as_count <- function(scaled) (10 * pmax(scaled, 0))^2
observed <- as_count(spots[held_out])
forecast <- as_count(predict(model, windows(held_out), verbose = 0)[, 1])
last_value <- as_count(spots[held_out - horizon])
errors <- c(model = mean(abs(forecast - observed)), baseline = mean(abs(last_value - observed)))
cat(sprintf(
  "Mean absolute error from 1960 on: model %.1f, last-value baseline %.1f sunspots\n",
  errors[["model"]],
  errors[["baseline"]]
))

path <- c(commandArgs(trailingOnly = TRUE), "sunspots.png")[[1]]
colours <- c("grey65", "darkorange", "navy")
png(path, width = 1000, height = 450)
matplot(
  years[held_out],
  cbind(observed, last_value, forecast),
  type = "l",
  lty = 1,
  lwd = c(1, 1, 2),
  col = colours,
  xlab = "Year",
  ylab = "Sunspots",
  main = "Twelve months ahead, on held-out years"
)
legend("topright", c("observed", "last value", "model"), col = colours, lwd = 2, bty = "n")
invisible(dev.off())
cat("Saved", path, "\n")

stopifnot(errors[["model"]] < errors[["baseline"]])
