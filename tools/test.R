# Runs testthat on the installed package. In CI, a skipped test is a failure.
filter <- commandArgs(trailingOnly = TRUE)
results <- as.data.frame(testthat::test_dir(
  "tests/testthat",
  filter = if (any(nzchar(filter))) filter[[1]],
  package = "kerasfleet",
  load_package = "installed",
  reporter = testthat::SummaryReporter$new(max_reports = 50),
  stop_on_failure = FALSE
))
bad <- results$failed > 0 | results$error
cat("\nSeconds by file:\n")
print(round(sort(tapply(results$real, results$file, sum), decreasing = TRUE)))
cat(sprintf(
  "testthat: %d passed, %d failed, %d skipped\n",
  sum(!bad & !results$skipped),
  sum(bad),
  sum(results$skipped)
))
quit(status = as.integer(any(bad) || (nzchar(Sys.getenv("CI")) && any(results$skipped))))
