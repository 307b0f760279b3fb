# Knits each vignettes/*.Rmd.orig into an .Rmd with its results and no code to run,
# so that building the package needs no Python. To knit only some, name them:
# `Rscript tools/render-vignettes.R examples recovery`.
setwd("vignettes")
chosen <- commandArgs(trailingOnly = TRUE)
sources <- if (length(chosen)) paste0(chosen, ".Rmd.orig") else dir(pattern = "[.]Rmd[.]orig$")
for (source in sources) {
  callr::r(args = list(source), timeout = 900, function(source) {
    options(keras.verbose = 2, width = 90)
    knitr::opts_chunk$set(collapse = TRUE, comment = "#>", error = FALSE)
    knitr::opts_chunk$set(fig.path = "figures/", fig.cap = "")
    knitr::knit(source, sub("[.]orig$", "", source), quiet = TRUE, envir = globalenv())
  })
}
