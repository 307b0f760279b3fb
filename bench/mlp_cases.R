# The cases for the engines of parsnip's mlp() and bag_mlp(). cases.R says what a case is.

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

# Each model's error on the `tables`: a geometric mean over two splits, against the better peer's.
errors_on <- function(tables, splits = 1:2) {
  local_fleet()
  ratios <- vapply(tables, FUN.VALUE = c(bag_mlp = 0, mlp = 0), function(table) {
    errors <- vapply(splits, FUN.VALUE = numeric(4), function(seed) {
      data <- split_table(table(), seed)
      vapply(table_models, FUN.VALUE = 0, function(model) {
        set.seed(seed)
        error_of(model(data$training$x, data$training$y, data$testing$x), data$testing$y)
      })
    })
    errors <- apply(errors, 1, geometric_mean)
    errors[c("bag_mlp", "mlp")] / min(errors[c("ranger", "glmnet")])
  })
  bag <- ratios["bag_mlp", ]
  list(
    work = c(
      sprintf("bag_mlp() on %d tables", length(bag)),
      paste("bag_mlp() on", names(bag)),
      sprintf("mlp() on the %d tables", length(bag))
    ),
    theirs = 1,
    ours = unname(c(geometric_mean(bag), bag, geometric_mean(ratios["mlp", ])))
  )
}

geometric_mean <- function(x) exp(mean(log(x)))

table_case <- function(work, run) {
  case(work, "the better peer", "of its error", run, backends = "jax")
}

cases$tables <- table_case("bag_mlp() on the eight tables", \() {
  source("bench/tables.R")
  c(errors_on(judged_tables), list(within = c(0.87, rep(1.1, 8), NA)))
})

cases$design_tables <- table_case("bag_mlp() on the tables that its defaults were chosen on", \() {
  source("bench/tables.R")
  errors_on(design_tables)
})

cases$bag <- case("bag_mlp() on credit_data", "ranger", "s", within = 15, backends = "jax", \() {
  source("bench/tables.R")
  data <- split_table(judged_tables$credit_data(), 1)
  in_new_session <- function(data) {
    source("bench/tables.R")
    lapply(c("kerasfleet", "parsnip"), loadNamespace)
    system.time(table_models$bag_mlp(data$training$x, data$training$y, data$testing$x))[["elapsed"]]
  }
  timed <- \(model) seconds_of(model(data$training$x, data$training$y, data$testing$x))
  list(
    work = paste("bag_mlp() on credit_data, with", c("the trainer's start", "that of Python too")),
    theirs = stats::median(replicate(3, timed(table_models$ranger))),
    ours = c(timed(table_models$bag_mlp), callr::r(in_new_session, list(data)))
  )
})
