# Lints all R code, tests and scripts included, with the names that the tests can see.
library(testthat)
suppressPackageStartupMessages(library(keras3))
for (helper in Sys.glob("tests/testthat/helper-*.R")) {
  source(helper)
}
self <- super <- tape <- NULL # Keras's classes provide these.
lints <- lintr::lint_dir(".", pattern = "\\.R$")
print(lints)
quit(status = as.integer(length(lints) > 0))
