# Evaluates `code`, and returns its `value` or its error, and the texts of what it has `said`.
hearing <- function(code) {
  said <- character()
  note <- function(condition) {
    said <<- c(said, stats::setNames(conditionMessage(condition), class(condition)[[1]]))
    tryInvokeRestart(if (inherits(condition, "warning")) "muffleWarning" else "muffleMessage")
  }
  value <- tryCatch(withCallingHandlers(code, warning = note, message = note), error = identity)
  list(value = value, said = said[!grepl("^Items", said)])
}

# Runs a script without Keras to its end. Its expectations are checked there, where its variables
# are global, as a user's are.
expect_script <- function(code, ..., packages = "kerasfleet", frame = parent.frame()) {
  script <- start_script(
    !!rlang::enexpr(code),
    ...,
    packages = c("testthat", packages),
    frame = frame
  )
  expect_script_succeeds(script, seconds = 300) # A script may make 20 maps, each with new runners.
  invisible(script)
}

await_file <- function(script, name, seconds = 120) {
  path <- file.path(script$folder, name)
  wait_until(\() all(file.exists(path)) || !script$process$is_alive(), seconds, script$output())
}
