#' A network for tables that needs no tuning
#'
#' `parsnip::bag_mlp() |> parsnip::set_engine("kerasfleet")` trains twenty small networks as one
#' program, with [fit_together()], and predicts with their weighted mean. It does regression and
#' classification on either backend, though many times faster on JAX, and needs no baguette.
#' `kerasfleet_bag()` is the function that parsnip calls. Give `hidden_units`, `penalty` and
#' `epochs` to `bag_mlp()`, and the other arguments to `set_engine()`. See `vignette("tidymodels")`.
#'
#' @section What it does:
#' 1. It centres and scales each predictor by its quartiles, and clips it smoothly at three
#'    deviations. So the table may be unscaled and skewed, with outliers and constant columns. Far
#'    outside the training data, predictions level off.
#' 2. It deals the rows into five folds with like outcomes, and trains four settings on each. A
#'    network has a linear model beside its hidden layers. It also sees the first 16 principal
#'    components and, if there are at most 64 numeric predictors, four learnt waves of each.
#' 3. Each network keeps the weights of its best epoch on its fold's own rows.
#' 4. It weights the settings by their predictions for those rows. With few rows, the shares stay
#'    nearly equal.
#' 5. It calibrates probabilities on the same rows. With `n` rows and `k` classes, none is below
#'    `1 / ((n + 1) * k)`.
#'
#' The data, case weights, seeds, predictions and saving are as in [kerasfleet_mlp()].
#'
#' @inheritParams kerasfleet_mlp
#' @param hidden_units The units of each hidden layer, in every network.
#' @param penalty The weight decay of the optimizer, AdamW. So its useful values, from about 0.001
#'   to 1, are larger than those of `mlp()`.
#' @param epochs The most passes over the data, over which the learning rate falls to 0. `NULL`
#'   makes about 1,000 steps, but at least 8 passes.
#' @param devices The devices, as in [fit_together()].
#' @param verbose As in [fit_together()].
#' @param ... Must be empty.
#' @returns An object of class `kerasfleet_bag`. It prints its `held_out` error, and `picked`, which
#'   has each setting's share. The settings differ in the `pace` at which the dense layers learn,
#'   their `depth` of influence beside the linear model, the `noise` of dropout, the weight of the
#'   principal `components`, and the frequency of the `waves`. The error is the RMSE or the log
#'   loss. It is a little too low, since the same rows chose the epochs and the shares. `plot()`
#'   draws the mean history of the setting with the largest share. `extract_keras_model()` gives all
#'   the networks as one Keras model.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true") && rlang::is_installed("parsnip")
#' library(parsnip)
#' set.seed(1)
#' bag <- bag_mlp("classification", epochs = 15) |> set_engine("kerasfleet") |>
#'   fit(Species ~ ., iris)
#' bag
#' predict(bag, iris[c(1, 51, 101), ], type = "prob")
#' @export
kerasfleet_bag <- function(
  x,
  y,
  ...,
  weights = NULL,
  hidden_units = c(64, 64),
  penalty = 0.1,
  epochs = NULL,
  devices = NULL,
  control = fleet_control(),
  verbose = 0,
  class_weights = NULL
) {
  check_tidymodels("parsnip")
  check_no_dots(rlang::enexprs(...))
  settings <- list(
    hidden_units = as_counts(hidden_units),
    penalty = as_rate(penalty, zero_ok = TRUE)
  )
  epochs <- if (!is.null(epochs)) as_counts(epochs, single = TRUE)
  as_control(control)
  control$on_interrupt <- "signal" # Otherwise half a fit would pass for a whole one.
  data <- with_robust_scaling(mlp_data(x, y, weights, 0, class_weights))
  rows <- bag_rows(data)
  steps <- sum(rows$fold != 1) / rows$batch_size
  epochs <- epochs %||% as.integer(max(8, round(1000 / steps)))
  shape <- bag_shape(data, settings$hidden_units)
  truth <- list(y = data$y[rows$number, , drop = FALSE], weight = rows$weight)
  truth$has_classes <- shape$has_classes
  counts <- colSums(truth$y * rows$weight)
  prior <- if (shape$has_classes) log((counts + 0.5) / sum(counts)) else 0
  fits <- rlang::try_fetch(
    fit_together(
      \(...) bag_member(shape, list(...), prior, settings$penalty, steps * epochs),
      data$x[rows$number, , drop = FALSE],
      truth$y,
      bag_settings,
      rows$fold,
      epochs = epochs,
      batch_size = rows$batch_size,
      sample_weight = rows$weight,
      patience = max(5, epochs %/% 2),
      devices = devices,
      control = control,
      verbose = verbose
    ),
    # It says where the finished members are, but there will be no fit of them.
    kerasfleet_message_interrupted = function(message) invokeRestart("muffleMessage")
  )
  if (nrow(fits) < nrow(bag_settings) * max(rows$fold) || any(fits$status == "diverged")) {
    cli::cli_abort(
      "Some of the networks diverged, or did not finish within the {.arg time_limit}.",
      class = error_class(if (any(fits$status == "diverged")) "divergence" else "unfinished")
    )
  }
  new_bag_fit(fits, shape, data, truth, c(settings, epochs = epochs))
}

# The fields are those of version 2 in mlp-stored.R, with `held_out` and `picked`.
new_bag_fit <- function(fits, shape, data, truth, settings) {
  by_setting <- unname(split(fits, setting_numbers(fits$.member)))
  held_out <- lapply(by_setting, \(its) held_out_predictions(unclass(its$.member)))
  held_out <- if (shape$has_classes) lapply(held_out, softmax) else held_out
  shares <- picked_shares(held_out, truth)
  mean <- blended(held_out, shares)
  calibration <- if (shape$has_classes) calibration_for(mean, truth)
  error_of <- function(predictions) {
    if (shape$has_classes) {
      return(held_out_loss(calibrated(predictions, calibration), truth))
    }
    truth$y <- unscaled(truth$y, data$outcomes)
    sqrt(held_out_loss(unscaled(predictions, data$outcomes), truth))
  }
  folds <- nrow(by_setting[[1]])
  local_random_streams()
  members <- unclass(fits$.member)
  model <- suspendInterrupts(bag_model(
    shape,
    members,
    rep(shares / folds, each = folds),
    calibration
  ))
  fit <- list(
    version = mlp_version,
    file = model_file(model, may_fail = FALSE),
    predictors = data$predictors,
    outcomes = data$outcomes,
    levels = data$levels,
    link = "identity",
    epochs = settings$epochs,
    package = topenv(),
    history = mean_history(by_setting[[which.max(shares)]]$.member),
    settings = settings,
    rows = c(training = length(data$training), folds = folds),
    held_out = error_of(mean),
    picked = cbind(
      share = shares,
      error = vapply(held_out, error_of, 0),
      epoch = vapply(by_setting, \(its) mean(its$epoch), 0),
      bag_settings
    )
  )
  the$mlp <- list(key = rlang::hash(fit$file), model = model)
  structure(fit, class = c("kerasfleet_bag", "kerasfleet_mlp"))
}

# Over the epochs that all the `members` have trained.
mean_history <- function(members) {
  epochs <- seq_len(min(vapply(members, \(member) length(member$history$loss), 0)))
  logs <- lapply(epochs, function(epoch) {
    of_epoch <- \(name) mean(vapply(members, \(member) member$history[[name]][[epoch]], 0))
    lapply(rlang::set_names(c("loss", "val_loss")), of_epoch)
  })
  new_history(list(epochs = length(epochs)), as.list(epochs), logs)
}

#' @export
print.kerasfleet_bag <- function(x, ...) {
  x <- as_mlp_fit(x)
  is_numeric <- is.null(x$levels)
  writeLines(c(
    cli::format_inline(
      "<kerasfleet_bag> {length(x$predictors$name)} predictor{?s}, {length(x$outcomes$name)} ",
      if (is_numeric) "outcome{?s}" else "classes",
      ", {x$rows[[1]]} rows"
    ),
    strwrap(paste0(names(x$settings), ": ", lapply(x$settings, toString), collapse = "; ")),
    sprintf("Held-out %s: %.4g", if (is_numeric) "RMSE" else "log loss", x$held_out),
    sprintf("The settings, each on %d folds:", x$rows[["folds"]])
  ))
  print(x$picked, digits = 3, row.names = FALSE)
  invisible(x)
}

# Like with_scaling(). A predictor's centre and scale go by its quartiles, which an outlier does not
# move, unless half of its values are equal.
with_robust_scaling <- function(data) {
  x <- data$x
  data <- with_scaling(data, c(x = TRUE, y = TRUE))
  for (i in seq_len(ncol(x))) {
    values <- x[data$training, i]
    quartiles <- stats::quantile(values, 1:3 / 4, names = FALSE)
    if (is_constant_but_for_rounding(values)) {
      data$predictors$scale[[i]] <- Inf # Nothing can be learnt of other values.
    } else if (length(unique(values)) == 2) {
      data$predictors$scale[[i]] <- diff(range(values)) / 2
    } else if (!is_constant_but_for_rounding(quartiles)) {
      data$predictors$center[[i]] <- quartiles[[2]]
      data$predictors$scale[[i]] <- (quartiles[[3]] - quartiles[[1]]) / 1.35
    }
  }
  data$x <- scaled(x, data$predictors)
  data
}

# Deals the rows into folds that are alike in their outcomes. Returns the `number`, the `fold` and
# the `weight` of each row to train on, and the `batch_size`. Spare rows of no weight make each fold
# the same number of whole batches, so that one compiled step serves all.
bag_rows <- function(data, call = caller_env()) {
  distinct <- unique(data$training) # The copies of a row stay in one fold.
  if (length(distinct) < 2) {
    abort_argument("A fit needs at least two rows, so that it can hold one out.", call = call)
  }
  folds <- min(5, length(distinct))
  outcome <- if (is.null(data$levels)) data$y[distinct, 1] else max.col(data$y, "first")[distinct]
  dealt <- distinct[order(outcome, sample.int(length(distinct)))]
  fold <- c(replicate(ceiling(length(dealt) / folds), sample.int(folds)))
  by_fold <- split(data$training, fold[match(data$training, dealt)])
  most <- max(lengths(by_fold))
  batches <- ceiling(most / min(max(128, most / 64), 1024))
  size <- batches * ceiling(most / batches)
  weights <- data$weights %||% rep(1, nrow(data$x))
  list(
    number = unlist(lapply(by_fold, rep_len, size), use.names = FALSE),
    fold = rep(seq_len(folds), each = size),
    weight = unlist(
      lapply(by_fold, \(its) c(weights[its], rep(0, size - length(its)))),
      use.names = FALSE
    ),
    batch_size = size / batches
  )
}
