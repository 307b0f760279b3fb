# Sets up a session for a case of cases.R: two CPU devices, the packages and the helpers.
Sys.setenv(TF_CPP_MIN_LOG_LEVEL = "3")
on_jax <- Sys.getenv("KERAS_BACKEND") == "jax"
if (on_jax) {
  reticulate::import("jax")$config$update("jax_num_cpu_devices", 2L)
} else {
  tf <- reticulate::import("tensorflow")
  tf$config$set_logical_device_configuration(
    tf$config$list_physical_devices("CPU")[[1]],
    rep(list(tf$config$LogicalDeviceConfiguration()), 2)
  )
}
library(keras3)
library(kerasfleet)
options(keras.verbose = 0)
for (file in c("work", "timing", "memory")) {
  source(sprintf("bench/%s.R", file))
}
