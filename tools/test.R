# Runs testthat on the installed package. In CI, a skipped test is a failure.
# With arguments, it runs the files whose names match any of them.
filter <- paste(commandArgs(trailingOnly = TRUE), collapse = "|")
results <- as.data.frame(testthat::test_dir(
  "tests/testthat",
  filter = if (nzchar(filter)) filter,
  package = "kerasfleet",
  load_package = "installed",
  reporter = testthat::SummaryReporter$new(max_reports = 50),
  stop_on_failure = FALSE
))
bad <- results$failed > 0 | results$error
seconds <- round(sort(tapply(results$real, results$file, sum), decreasing = TRUE))
cat("Seconds:", paste(gsub("^test-|[.]R$", "", names(seconds)), seconds), fill = 100)
cat(sprintf("Failed in %s: %s\n", results$file[bad], results$test[bad]), sep = "")
cat(sprintf(
  "testthat on %s: %d passed, %d failed, %d skipped\n",
  Sys.getenv("KERAS_BACKEND", "tensorflow"),
  sum(!bad & !results$skipped),
  sum(bad),
  sum(results$skipped)
))
quit(status = as.integer(any(bad) || (nzchar(Sys.getenv("CI")) && any(results$skipped))))
