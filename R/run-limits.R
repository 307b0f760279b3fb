# Applies keras3::config_set_max_epochs() and config_set_max_steps_per_epoch()
# to a run's arguments, as fit() does.
within_limits <- function(arguments, object) {
  limits <- core()$limits(object)
  if (isTRUE(arguments$epochs > limits$epochs)) {
    arguments$epochs <- as.integer(limits$epochs)
    inform_limit("config_set_max_epochs() limits this fit to {limits$epochs} epoch{?s}.", limits)
  }
  is_over <- function(data) !is.null(data) && isTRUE((data$steps %||% Inf) > limits$steps)
  over <- Filter(function(name) is_over(arguments[[name]]), c("data", "validation"))
  for (name in over) {
    arguments[[name]]$capped <- is.null(arguments[[name]]$steps)
    arguments[[name]]$steps <- as.integer(limits$steps)
  }
  if (length(over)) {
    inform_limit(
      "config_set_max_steps_per_epoch() limits each pass to {limits$steps} step{?s}.",
      limits
    )
  }
  arguments
}

inform_limit <- function(template, limits) {
  signal_notice(list(what = "message", kind = "limit", text = cli::pluralize(template)))
}
