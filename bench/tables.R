# Public tables for bag_mlp(), and how a model is scored on them.

from_package <- function(name, package = "modeldata") {
  get(utils::data(list = name, package = package, envir = env <- new.env()), env)
}

# The outcome becomes the column `y`.
table_of <- function(data, outcome, without = NULL, fn = identity) {
  data <- as.data.frame(data)
  data <- data[!is.na(data[[outcome]]), ]
  cbind(y = fn(data[[outcome]]), data[setdiff(names(data), c(outcome, without))])
}

# The targets are for these. No default was chosen on them.
judged_tables <- list(
  ames = \() table_of(from_package("ames"), "Sale_Price", fn = log),
  concrete = \() table_of(from_package("concrete"), "compressive_strength"),
  meats = \() table_of(from_package("meats"), "fat", c("water", "protein")),
  credit_data = \() table_of(from_package("credit_data"), "Status"),
  cells = \() table_of(from_package("cells"), "class", "case"),
  attrition = \() table_of(from_package("attrition"), "Attrition"),
  penguins = \() table_of(from_package("penguins"), "sex"),
  Boston = \() table_of(from_package("Boston", "MASS"), "medv")
)

# The defaults were chosen on these.
design_tables <- list(
  ad_data = \() table_of(from_package("ad_data"), "Class"),
  mlc_churn = \() table_of(from_package("mlc_churn"), "churn"),
  hpc_data = \() table_of(from_package("hpc_data"), "class"),
  scat = \() table_of(from_package("scat"), "Species"),
  Sacramento = \() table_of(from_package("Sacramento"), "price", fn = log),
  chem_proc_yield = \() table_of(from_package("chem_proc_yield"), "yield"),
  biomass = \() table_of(from_package("biomass"), "HHV", c("sample", "dataset")),
  car_prices = \() table_of(from_package("car_prices"), "Price", fn = log),
  Vehicle = \() table_of(from_package("Vehicle", "mlbench"), "Class"),
  Glass = \() table_of(from_package("Glass", "mlbench"), "Type"),
  Ozone = \() table_of(from_package("Ozone", "mlbench"), "V4", c("V2", "V3")),
  Pima = \() table_of(rbind(MASS::Pima.tr, MASS::Pima.te), "type"),
  crabs = \() table_of(MASS::crabs, "sex", "index"),
  quakes = \() table_of(datasets::quakes, "mag")
)

# A quarter of the rows is for testing. Missing values are imputed, and factors become dummies.
split_table <- function(data, seed) {
  set.seed(seed)
  is_test <- seq_len(nrow(data)) %in% sample.int(nrow(data), nrow(data) %/% 4)
  recipe <- recipes::recipe(y ~ ., data[!is_test, ]) |>
    recipes::step_impute_median(recipes::all_numeric_predictors()) |>
    recipes::step_impute_mode(recipes::all_nominal_predictors()) |>
    recipes::step_unorder(recipes::all_ordered_predictors()) |>
    recipes::step_dummy(recipes::all_nominal_predictors()) |>
    recipes::step_zv(recipes::all_predictors())
  recipe <- suppressWarnings(recipes::prep(recipe))
  parts <- list(training = data[!is_test, ], testing = data[is_test, ])
  lapply(parts, function(part) {
    part <- as.data.frame(suppressWarnings(recipes::bake(recipe, part)))
    list(x = part[names(part) != "y"], y = part$y)
  })
}

# The RMSE, or the log loss of a matrix with a column for each class.
error_of <- function(predictions, y) {
  if (!is.factor(y)) {
    return(sqrt(mean((c(predictions) - y)^2)))
  }
  -mean(log(pmax(predictions[cbind(seq_along(y), match(y, colnames(predictions)))], 1e-15)))
}

# Each takes the training data and the new predictors, and returns what error_of() takes.
table_models <- list(
  ranger = function(x, y, new) {
    forest <- ranger::ranger(x = x, y = y, probability = is.factor(y), num.threads = 1)
    stats::predict(forest, new, num.threads = 1)$predictions
  },
  glmnet = function(x, y, new) {
    family <- if (is.factor(y)) "multinomial" else "gaussian"
    path <- suppressWarnings(glmnet::cv.glmnet(as.matrix(x), y, family = family))
    drop(stats::predict(path, as.matrix(new), s = "lambda.min", type = "response"))
  },
  bag_mlp = function(x, y, new) by_engine(parsnip::bag_mlp, x, y, new),
  mlp = function(x, y, new) by_engine(parsnip::mlp, x, y, new)
)

by_engine <- function(model, x, y, new) {
  spec <- model(if (is.factor(y)) "classification" else "regression", engine = "kerasfleet")
  stats::predict(parsnip::fit_xy(spec, x, y), new, type = "raw")
}
