#' A network for tables that needs no tuning
#'
#' @export
kerasfleet_bag <- function(
  x,
  y,
  ...,
  weights = NULL,
  hidden_units = NULL,
  penalty = NULL,
  epochs = NULL,
  devices = NULL,
  control = fleet_control(),
  verbose = 0,
  class_weights = NULL
) {
  check_tidymodels("parsnip")
  check_no_dots(rlang::enexprs(...))
  hidden_units <- as_counts(hidden_units %||% bag_tuning$units, arg = "hidden_units")
  penalty <- as_rate(penalty %||% bag_tuning$decay, zero_ok = TRUE, arg = "penalty")
  epochs <- if (!is.null(epochs)) as_counts(epochs, single = TRUE)
  as_control(control)
  control$on_interrupt <- "signal" # Otherwise half a fit would pass for a whole one.
  data <- with_robust_scaling(mlp_data(x, y, weights, 0, class_weights))
  rows <- bag_rows(data)
  steps_each <- (length(rows$number) - sum(rows$fold == 1)) / rows$batch_size
  epochs <- epochs %||% bag_epochs(steps_each, rows$batch_size)
  distinct <- apply(data$x[data$training, , drop = FALSE], 2, \(its) length(unique(its)))
  shape <- list(
    inputs = ncol(data$x),
    outputs = ncol(data$y),
    hidden_units = hidden_units,
    waved = if (sum(distinct > 2) <= bag_tuning$most_waved) which(distinct > 2) - 1L,
    has_classes = !is.null(data$levels)
  )
  y <- data$y[rows$number, , drop = FALSE]
  prior <- if (shape$has_classes) log((colSums(y * rows$weight) + 0.5) / sum(rows$weight)) else 0
  build <- function(...) bag_member(shape, list(...), prior, penalty, steps_each * epochs)
  fits <- fit_together(
    build,
    data$x[rows$number, , drop = FALSE],
    y,
    bag_settings,
    rows$fold,
    epochs = epochs,
    batch_size = rows$batch_size,
    sample_weight = rows$weight,
    patience = epochs,
    devices = devices,
    control = control,
    verbose = verbose
  )
  list(fits = fits, data = data, rows = rows, y = y, shape = shape)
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
      next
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
  batches <- ceiling(most / min(max(bag_tuning$batch, most / 64), 1024))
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

# A small table gets many passes, and a large one few.
bag_epochs <- function(steps_each, batch_size) {
  as.integer(max(8, round(min(bag_tuning$steps, bag_tuning$rows / batch_size) / steps_each)))
}
