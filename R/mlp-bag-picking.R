# Weights the settings of kerasfleet_bag() by what they have predicted for the rows that they held
# out. `held_out` has a matrix of such outcomes or probabilities for each setting.

# The mean squared error or the log loss. `truth` has the outcomes `y`, each row's `weight`, and
# whether it `has_classes`.
held_out_loss <- function(predictions, truth) {
  losses <- if (truth$has_classes) {
    -log(pmax(rowSums(predictions * truth$y), 1e-15))
  } else {
    rowMeans((predictions - truth$y)^2)
  }
  stats::weighted.mean(losses, truth$weight)
}

blended <- function(held_out, shares) Reduce(`+`, Map(`*`, held_out, shares))

# The shares under which the held-out rows are likeliest. A prior keeps them near equal where the
# rows are few, since those then favour a setting by chance.
picked_shares <- function(held_out, truth, prior = 8) {
  rows <- sum(truth$weight > 0)
  shares_at <- \(scores) c(softmax(t(scores)))
  surprise <- function(scores) {
    loss <- held_out_loss(blended(held_out, shares_at(scores)), truth)
    rows *
      (if (truth$has_classes) loss else log(loss + 1e-12) / 2) -
      prior * sum(log(shares_at(scores)))
  }
  shares_at(stats::nlminb(numeric(length(held_out)), surprise, lower = -9, upper = 9)$par)
}

# Probabilities are raised to a `power`, and a share of each row, the `floor`, is spread evenly. So
# many rows cannot show that a class is much rarer than that.
calibration_for <- function(probabilities, truth) {
  rows <- sum(truth$weight > 0)
  with_power <- \(power) list(power = power, floor = 1 / (rows + 1))
  # The penalty keeps the power near 1 where the rows are few.
  loss <- function(log_power) {
    held_out_loss(calibrated(probabilities, with_power(exp(log_power))), truth) +
      10 * log_power^2 / rows
  }
  with_power(exp(stats::optimize(loss, c(-1, 1))$minimum))
}

calibrated <- function(probabilities, calibration) {
  raised <- probabilities^calibration$power
  (1 - calibration$floor) * raised / rowSums(raised) + calibration$floor / ncol(raised)
}

softmax <- function(scores) {
  raised <- exp(scores - scores[cbind(seq_len(nrow(scores)), max.col(scores, "first"))])
  raised / rowSums(raised)
}
