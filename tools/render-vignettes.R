# Knits each vignettes/*.Rmd.orig into an .Rmd with its results and no code to run,
# so that building the package needs no Python.
setwd("vignettes")
for (source in dir(pattern = "[.]Rmd[.]orig$")) {
  callr::r(args = list(source), timeout = 900, function(source) {
    options(keras.verbose = 2, width = 90)
    knitr::opts_chunk$set(collapse = TRUE, comment = "#>", error = FALSE, fig.path = "figures/")
    knitr::knit(source, sub("[.]orig$", "", source), quiet = TRUE, envir = globalenv())
  })
}
