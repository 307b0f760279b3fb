# Turns the tables that kerasfleet_mlp() is given into the numbers that its network gets.

# Returns the matrices `x` and `y`, the case `weights`, and the numbers of the rows for `training`
# and for `validation`. The rest is what a prediction needs: the `predictors` and the `outcomes`,
# as from scaling_of(), and any `levels`.
mlp_data <- function(x, y, weights, validation, normalize, call = caller_env()) {
  x <- as_numbers(x, "predictor", call)
  levels <- if (is.factor(y)) y[0]
  y <- if (is.factor(y)) as_indicators(y, call) else as_outcomes(y, call)
  if (nrow(y) != nrow(x) || !nrow(x) || !ncol(x)) {
    abort_argument(
      "The data has {ncol(x)} predictor{?s}, in {nrow(x)} row{?s}, and {nrow(y)} outcome{?s}.
       A fit needs a predictor and a row, and an outcome for each row.",
      call = call
    )
  }
  check_case_weights(weights, nrow(x), call)
  rows <- if (is.null(weights)) seq_len(nrow(x)) else which(weights > 0)
  check_finite(x, rows, "predictor", call)
  check_finite(y, rows, "outcome", call, is_named = is.null(levels))

  held_out <- ceiling(validation * length(rows))
  if (held_out >= length(rows)) {
    abort_argument(
      "{.arg validation} leaves none of the {length(rows)} row{?s} to train on.",
      call = call
    )
  }
  is_held_out <- seq_along(rows) %in% sample.int(length(rows), held_out)
  training <- rows[!is_held_out]
  weights <- if (!is.null(weights)) as.double(weights) / mean(as.double(weights[training]))
  predictors <- scaling_of(x, training, weights, normalize)
  outcomes <- scaling_of(y, training, weights, normalize && is.null(levels))
  list(
    x = scaled(x, predictors),
    y = scaled(y, outcomes),
    weights = weights,
    training = training,
    validation = rows[is_held_out],
    predictors = predictors,
    outcomes = outcomes,
    levels = levels
  )
}

# The scaled predictors of a `fit` in `new_data`.
mlp_inputs <- function(fit, new_data, call = caller_env()) {
  absent <- setdiff(fit$predictors$name, colnames(new_data))
  if (length(absent)) {
    abort_argument("{.arg new_data} lacks the predictor{?s} {.field {absent}}.", call = call)
  }
  scaled(
    as_numbers(new_data[, fit$predictors$name, drop = FALSE], "predictor", call),
    fit$predictors
  )
}

# A matrix of doubles. `role` is what an error calls a column.
as_numbers <- function(x, role, call) {
  names <- colnames(x)
  if (length(names) != NCOL(x) || anyDuplicated(names) || !all(nzchar(names))) {
    abort_argument("Each {role} must be a column with a name of its own.", call = call)
  }
  x <- as.data.frame(x)
  is_numbers <- function(column) {
    is.null(dim(column)) &&
      (is.numeric(column) || is.logical(column) || inherits(column, c("Date", "POSIXt")))
  }
  others <- names[!vapply(x, is_numbers, TRUE)]
  if (length(others)) {
    abort_argument(
      c(
        "{cli::qty(others)}The {role}{cli::qty(others)}{?s} {.field {others}} must be numeric.",
        i = if (role == "predictor") "Use a formula, or {.fn recipes::step_dummy}."
      ),
      call = call
    )
  }
  numbers <- as.double(unlist(lapply(x, as.double), use.names = FALSE))
  matrix(numbers, nrow(x), ncol(x), dimnames = list(NULL, names))
}

as_outcomes <- function(y, call) {
  y <- if (is.null(dim(y))) data.frame(y = y) else as.data.frame(y)
  # A column of `cbind(log(a), b)` may have no name.
  names(y) <- make.unique(ifelse(nzchar(names(y)), names(y), paste0("V", seq_along(y))))
  as_numbers(y, "outcome", call)
}

# One column for each level, with a 1 in the rows that have it.
as_indicators <- function(y, call) {
  if (nlevels(y) < 2) {
    abort_argument("The outcome must have at least two levels, not {nlevels(y)}.", call = call)
  }
  1 * outer(as.integer(y), rlang::set_names(seq_len(nlevels(y)), levels(y)), "==")
}

check_case_weights <- function(weights, rows, call) {
  if (is.null(weights)) {
    return()
  }
  if (length(weights) != rows) {
    abort_argument(
      c(
        "There are {length(weights)} {.arg case_weights} for {rows} row{?s}.",
        i = "A formula drops rows with missing values, but not their weights. Remove them first."
      ),
      call = call
    )
  }
  if (!is.numeric(weights) || !all(is.finite(weights) & weights >= 0) || !any(weights > 0)) {
    abort_argument("{.arg case_weights} must be finite and at least 0, and not all 0.", call = call)
  }
}

check_finite <- function(x, rows, role, call, is_named = TRUE) {
  bad <- which(!is.finite(x[rows, , drop = FALSE]), arr.ind = TRUE)
  if (nrow(bad)) {
    name <- if (is_named && (role == "predictor" || ncol(x) > 1)) colnames(x)[[bad[1, 2]]]
    abort_argument(
      c(
        paste(
          "The",
          role,
          if (length(name)) "{.field {name}}",
          "is missing or infinite in row {rows[[bad[1, 1]]]}."
        ),
        i = "Remove such rows, or impute their values, as {.fn recipes::step_impute_mean} does."
      ),
      call = call
    )
  }
}

# Each column's `name`, and the `center` and the `scale` of its weighted `rows`.
scaling_of <- function(x, rows, weights, is_wanted) {
  center <- rep(0, ncol(x))
  scale <- rep(1, ncol(x))
  for (i in seq_len(ncol(x) * is_wanted)) {
    values <- x[rows, i]
    shares <- (weights[rows] %||% 1) / length(rows)
    is_constant <- all(values == values[[1]])
    center[[i]] <- if (is_constant) values[[1]] else sum(shares * values)
    scale[[i]] <- if (is_constant) 1 else sqrt(sum(shares * (values - center[[i]])^2))
  }
  list(name = colnames(x), center = center, scale = scale)
}

scaled <- function(x, scaling) {
  unname((x - rep(scaling$center, each = nrow(x))) / rep(scaling$scale, each = nrow(x)))
}

unscaled <- function(x, scaling) {
  x <- x * rep(scaling$scale, each = nrow(x)) + rep(scaling$center, each = nrow(x))
  `colnames<-`(x, scaling$name)
}
