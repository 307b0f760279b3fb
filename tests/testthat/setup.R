# Whether this advice is due depends on the machine's speed. test-with_fleet.R has its test.
assign("shown_notices", "cold_starts", asNamespace("kerasfleet")$the)

# Compiling takes most of a small fit's time on JAX, and many tests have the same model. So all
# their processes share what is compiled. It lies outside tempdir(), which some tests watch.
if (on_jax()) {
  withr::local_envvar(
    JAX_COMPILATION_CACHE_DIR = withr::local_tempdir(
      "compiled",
      dirname(tempdir()),
      "",
      teardown_env()
    ),
    JAX_DISABLE_MOST_OPTIMIZATIONS = "true", # pytest has XLA as it is for users.
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0,
    .local_envir = teardown_env()
  )
}
