# Runs testthat on the installed package. In CI, a skipped test is a failure, unless a mark has
# left it out.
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
is_left_out <- \(outcomes) any(grepl("Left out by a mark", lapply(outcomes, conditionMessage)))
left_out <- results$skipped & vapply(results$result, is_left_out, TRUE)
skipped <- results$skipped & !left_out
seconds <- round(sort(tapply(results$real, results$file, sum), decreasing = TRUE))
cat("Seconds:", paste(gsub("^test-|[.]R$", "", names(seconds)), seconds), fill = 100)
slowest <- utils::head(results[order(-results$real), ], 15)
cat(sprintf("%3.0f s: %s\n", slowest$real, slowest$test), sep = "")
complaints <- NULL
if (reticulate::py_available()) {
  versions <- reticulate::import_from_path("versions", "tests/python")
  complaints <- unlist(versions$complaints())
  writeLines(c(versions$summary(), complaints))
}
if (!nzchar(filter)) {
  source("tests/testthat/helper-sample.R")
  untested <- setdiff(guarantees, sub(":.*", "", results$test[!results$skipped]))
  writeLines(of_guarantees <- sprintf("No test has run for the guarantee `%s`.", untested))
  complaints <- c(complaints, of_guarantees)
}
dir.create("build", showWarnings = FALSE)
times <- sprintf("build/test-times-%s.csv", Sys.getenv("KERAS_BACKEND", "tensorflow"))
utils::write.csv(results[!results$skipped, c("file", "test", "real")], times, row.names = FALSE)
cat(sprintf("Failed in %s: %s\n", results$file[bad], results$test[bad]), sep = "")
cat(sprintf(
  "testthat on %s: %d passed, %d failed, %d skipped, %d left out by their marks\n",
  Sys.getenv("KERAS_BACKEND", "tensorflow"),
  sum(!bad & !results$skipped),
  sum(bad),
  sum(skipped),
  sum(left_out)
))
quit(
  status = as.integer(any(bad) || length(complaints) || (nzchar(Sys.getenv("CI")) && any(skipped)))
)
