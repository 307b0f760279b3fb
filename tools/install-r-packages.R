# Installs what DESCRIPTION and the development tools need and R lacks, from
# CRAN, into the library given as the only argument. Run by tools/with-env.
library_dir <- commandArgs(trailingOnly = TRUE)[[1]]
.libPaths(c(library_dir, .libPaths()))

repos <- getOption("repos")
if (!length(repos) || any(repos == "@CRAN@")) {
  utils::chooseCRANmirror(ind = 1, local.only = TRUE)
}

wanted <- c(
  "keras3",
  "reticulate",
  "rlang",
  "cli",
  "tfdatasets",
  "tensorflow",
  "keras",
  "mirai",
  "coro",
  "tfruns",
  "testthat",
  "processx",
  "callr",
  "ps",
  "withr",
  "tibble",
  "ggplot2",
  "knitr",
  "rmarkdown",
  "lintr",
  "roxygen2",
  "rcmdcheck",
  "globals",
  "remotes",
  "IRkernel",
  "rsample",
  "DBI",
  "duckdb",
  "parsnip",
  "recipes",
  "tune",
  "workflows"
)
absent <- function() setdiff(wanted, rownames(utils::installed.packages()))

if (length(absent())) {
  utils::install.packages(absent(), lib = library_dir, Ncpus = 2)
}
if (length(absent())) {
  stop("Could not install: ", toString(absent()), call. = FALSE)
}
