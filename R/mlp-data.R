# Turns the tables that kerasfleet_mlp() is given into the numbers that its network gets.

most_repeated_rows <- 1e5
most_dense_values <- 2^28

# Returns the matrices `x` and `y`, the case `weights`, and the numbers of the rows for `training`
# and for `validation`, which may repeat. It also returns any `levels`, and the `time_units` of the
# predictors.
mlp_data <- function(x, y, weights, validation, class_weights, call = caller_env()) {
  time_units <- time_units_of(x)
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

  if (is.integer(weights)) {
    # parsnip passes frequency weights as integers. Where there would be too many repeated rows,
    # each stands for several.
    counts <- as.double(weights)
    copies <- ceiling(counts / ceiling(sum(counts) / max(most_repeated_rows, length(rows))))
    weights <- if (any(copies != counts)) counts / pmax(copies, 1)
    rows <- rep(rows, copies[rows])
  }
  by_class <- class_weights_of(class_weights, y, rows, weights, is.factor(levels), call)
  weights <- if (is.null(by_class)) weights else as.double(weights %||% 1) * by_class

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
  list(
    x = x,
    y = y,
    weights = weights,
    training = training,
    validation = rows[is_held_out],
    levels = levels,
    time_units = time_units
  )
}

# Scales the `x` and the `y` of `data` as `is_wanted` says for each. Adds what a prediction needs:
# the `predictors` and the `outcomes`, as from scaling_of().
with_scaling <- function(data, is_wanted) {
  data$predictors <- scaling_of(data$x, data$training, data$weights, is_wanted[["x"]])
  data$predictors$time_unit <- data$time_units
  is_numeric <- is.null(data$levels)
  data$outcomes <- scaling_of(data$y, data$training, data$weights, is_wanted[["y"]] && is_numeric)
  data$x <- scaled(data$x, data$predictors)
  data$y <- scaled(data$y, data$outcomes)
  data
}

# For each row, the weight of its class. A single weight is that of the rarest class.
class_weights_of <- function(given, y, rows, weights, has_classes, call) {
  if (is.null(given)) {
    return(NULL)
  }
  classes <- colnames(y)
  is_named <- !is.null(names(given))
  fits <- if (is_named) setequal(names(given), classes) else length(given) %in% c(1, ncol(y))
  if (!has_classes || !is.numeric(given) || !fits || !all(is.finite(given) & given > 0)) {
    abort_argument(
      c(
        "{.arg class_weights} must be one number above 0, or one for each class of a factor.",
        i = if (has_classes) "The classes are {.val {classes}}."
      ),
      call = call
    )
  }
  if (length(given) == 1) {
    counts <- colSums(y[rows, , drop = FALSE] * (weights[rows] %||% 1))
    given <- replace(rep(1, ncol(y)), which.min(replace(counts, counts == 0, NA)), given)
  }
  as.vector(y %*% if (is_named) given[classes] else given)
}

# For each column, the seconds in its unit if it is a date or a time, and otherwise NA.
time_units_of <- function(x) {
  unit <- \(column) {
    if (inherits(column, "Date")) {
      86400
    } else if (inherits(column, "POSIXt")) {
      1
    } else {
      NA
    }
  }
  if (is.data.frame(x)) as.double(lapply(x, unit)) else rep(NA_real_, NCOL(x))
}

# The scaled predictors of a `fit` in `new_data`.
mlp_inputs <- function(fit, new_data, call = caller_env()) {
  absent <- setdiff(fit$predictors$name, colnames(new_data))
  if (length(absent)) {
    abort_argument("{.arg new_data} lacks the predictor{?s} {.field {absent}}.", call = call)
  }
  new_data <- new_data[, fit$predictors$name, drop = FALSE]
  x <- as_numbers(new_data, "predictor", call)
  factors <- time_units_of(new_data) / (fit$predictors$time_unit %||% NA)
  scaled(x * rep(replace(factors, is.na(factors), 1), each = nrow(x)), fit$predictors)
}

# A matrix of doubles. `role` is what an error calls a column.
as_numbers <- function(x, role, call) {
  names <- colnames(x)
  if (length(names) != NCOL(x) || anyDuplicated(names) || !all(nzchar(names))) {
    abort_argument("Each {role} must be a column with a name of its own.", call = call)
  }
  if (prod(dim(x)) > most_dense_values && (isS4(x) || has_sparse_columns(x))) {
    abort_argument(
      c(
        "The sparse {role}s would be {nrow(x)} by {ncol(x)} numbers once dense, and at most
         {most_dense_values} are taken.",
        i = "{.fn fit_distributed} takes a sparse matrix of any size."
      ),
      call = call
    )
  }
  x <- as.data.frame(if (inherits(x, "Matrix")) as.matrix(x) else x)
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

has_sparse_columns <- function(x) {
  isNamespaceLoaded("sparsevctrs") && is.data.frame(x) && sparsevctrs::has_sparse_elements(x)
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
    is_constant <- is_constant_but_for_rounding(values)
    center[[i]] <- if (is_constant) values[[1]] else sum(shares * values)
    scale[[i]] <- if (is_constant) 1 else sqrt(sum(shares * (values - center[[i]])^2))
  }
  list(name = colnames(x), center = center, scale = scale)
}

# What is left of a subtraction may be all that a column has. Its values then differ by a few
# multiples of a tiny power of two, as those of no measurement do.
is_constant_but_for_rounding <- function(values) {
  spread <- diff(range(values))
  step <- 2^(floor(log2(spread)) - 16)
  (spread < 1 && spread <= 1e-12 * max(abs(values))) ||
    (spread < 1e-6 && all((values - min(values)) %% step == 0))
}

scaled <- function(x, scaling) {
  unname((x - rep(scaling$center, each = nrow(x))) / rep(scaling$scale, each = nrow(x)))
}

unscaled <- function(x, scaling) {
  x <- x * rep(scaling$scale, each = nrow(x)) + rep(scaling$center, each = nrow(x))
  `colnames<-`(x, scaling$name)
}
