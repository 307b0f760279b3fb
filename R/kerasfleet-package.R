#' @keywords internal
#' @importFrom rlang %||%
"_PACKAGE"

the <- new.env(parent = emptyenv())
the$generators <- list()

.onLoad <- function(libname, pkgname) {
  if (!reticulate::py_available()) {
    reticulate::py_require("keras>=3.10")
  }
  # Otherwise the session reserves all GPU memory, and none is left for a trainer.
  if (!nzchar(Sys.getenv("TF_FORCE_GPU_ALLOW_GROWTH"))) {
    Sys.setenv(TF_FORCE_GPU_ALLOW_GROWTH = "true")
  }
}

python_dir <- function() {
  system.file("python", package = "kerasfleet", mustWork = TRUE)
}

# The Python core, imported on first use.
core <- function() {
  the$core <- the$core %||% suspendInterrupts(import_core("kerasfleet.api"))
  the$core
}

# keras3 is not loaded with this package, since the older keras package cannot
# share a session with it. This tells `R CMD check` that it is needed all the same.
uses_keras3 <- function() keras3::fit

# Here rather than in the core, which an older Python cannot parse.
check_python <- function(config = reticulate::py_config()) {
  if (numeric_version(config$version) < "3.10") {
    cli::cli_abort(
      c(
        "kerasfleet needs Python 3.10 or later, but {config$python} is {format(config$version)}.",
        i = "Restart R with RETICULATE_PYTHON set to a newer one, or to {.val managed} to let
             reticulate provide it."
      ),
      class = error_class("python"),
      call = NULL
    )
  }
}

# Imports without writing bytecode: a package must not change its library.
import_core <- function(module) {
  sys <- reticulate::import("sys")
  check_python()
  before <- sys$dont_write_bytecode
  sys$dont_write_bytecode <- TRUE
  on.exit(sys$dont_write_bytecode <- before)
  reticulate::import_from_path(module, python_dir())
}
