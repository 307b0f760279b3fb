# Lints all R code, tests and scripts included. The files that others rely on
# being sourced first are sourced here too, so that lintr knows their names.
library(testthat)
suppressPackageStartupMessages(library(keras3))
for (helper in Sys.glob("tests/testthat/helper-*.R")) {
  source(helper)
}
lints <- lintr::lint_dir(".", pattern = "\\.R$")
print(lints)
quit(status = as.integer(length(lints) > 0))
