# Lints all R code, tests and scripts included.
library(testthat)
for (helper in Sys.glob("tests/testthat/helper-*.R")) {
  source(helper)
}
lints <- lintr::lint_dir(".", pattern = "\\.R$")
print(lints)
quit(status = as.integer(length(lints) > 0))
