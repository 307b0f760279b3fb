# Lints all R code, tests and scripts included, with the names that those can see.
library(testthat)
suppressPackageStartupMessages(library(keras3))
benchmarks <- sprintf("bench/%s.R", c("cases", "gpu_cases", "tables", "work", "timing", "memory"))
for (helper in c(benchmarks, Sys.glob("tests/testthat/helper-*.R"))) {
  source(helper)
}
self <- super <- tape <- NULL # Keras's classes provide these.
lints <- lintr::lint_dir(".", pattern = "\\.R$")
print(lints)
quit(status = as.integer(length(lints) > 0))
