# The case for the engine of parsnip's mlp(). cases.R says what a case is.

# Tunes twelve candidates on four folds of `quakes`. Returns the seconds, and the best error.
# parsnip's own engine does not scale the predictors, so a recipe does that for both.
tuned_with <- function(engine, folds = 4, grid = mlp_grid) {
  set.seed(1)
  tune <- tune::tune
  network <- parsnip::mlp("regression", hidden_units = tune(), penalty = tune(), epochs = tune())
  recipe <- recipes::recipe(mag ~ ., datasets::quakes) |>
    recipes::step_normalize(recipes::all_numeric_predictors())
  workflow <- workflows::workflow(recipe, parsnip::set_engine(network, engine, verbose = 0))
  resamples <- rsample::vfold_cv(datasets::quakes, v = folds)
  seconds <- seconds_of(results <- with_fleet(tune::tune_grid(workflow, resamples, grid = grid)))
  c(seconds, tune::show_best(results, metric = "rmse")$mean[[1]])
}

mlp_grid <- expand.grid(hidden_units = c(8, 32), penalty = c(1e-4, 1e-2), epochs = c(10, 20, 40))

cases$tuning <- case("Tuning a workflow", 'the "keras3" engine', "s", \() {
  tuned_with("keras3", 2, mlp_grid[1, ]) # Neither is charged for what the packages set up once.
  list(
    work = c("Tuning 12 candidates on four folds, in with_fleet()", "The best candidate's error"),
    unit = c("s", "RMSE"),
    faster = c(if (on_jax) 6 else 1, NA),
    within = c(NA, 1),
    is_speedup = c(TRUE, FALSE),
    theirs = tuned_with("keras3"),
    ours = tuned_with("kerasfleet")
  )
})
