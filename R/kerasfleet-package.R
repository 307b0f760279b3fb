#' @keywords internal
#' @importFrom rlang %||% caller_arg caller_env
"_PACKAGE"

# The state that outlasts a run. Whatever belongs to one run is held by drive().
#
# * `core`: the Python module that R calls, once it has been imported.
# * `keras_settings`: the module of that name, which R calls without the rest of the core.
# * `loader_main`: the function that a loader runs, once it has been put together.
# * `report`: the latest run's report, for fit_report() with no argument.
# * `fleet`: the processes that are kept between runs, inside with_fleet().
# * `station`, `daemon_id`: on a mirai daemon, what runs the items of a fleet_map(), and its name.
# * `mlp`: the Keras model of the fit of kerasfleet_mlp() that was used last.
# * `launcher`, `far_end`: in the process of fleet_doctor(), what it checks, and has found.
# * `cold_starts`: the time that runs outside it have spent on starting trainers.
# * `shown_notices`: the kinds of message that are shown once in a session, and have been.
# * `generators`: the generator of each generator_dataset(), by id. The dataset cannot hold it,
#   since Python might then free an R object on another thread, which can freeze the session.
# * `inlets`: weak references to the Python side of each of those, by the same id.
# * `datasets`: how many of those have been made, so that no id is used twice.
the <- new.env(parent = emptyenv())
the$generators <- list()

.onLoad <- function(libname, pkgname) {
  if (!reticulate::py_available()) {
    # TensorFlow 2.22 accepts NumPy 2.6, but cannot be imported with it. Keras imports TensorFlow
    # on the JAX backend too.
    reticulate::py_require(c("keras>=3.10", "numpy<2.6", "flatbuffers", "cryptography"))
  }
  # Otherwise the backend in this session reserves the GPUs' memory, leaving none for a trainer.
  growth <- c(TF_FORCE_GPU_ALLOW_GROWTH = "true", XLA_PYTHON_CLIENT_PREALLOCATE = "false")
  unset <- growth[!nzchar(Sys.getenv(names(growth)))]
  if (length(unset)) {
    do.call(Sys.setenv, as.list(unset))
  }
  register_with_parsnip()
}

python_dir <- function() {
  system.file("python", package = "kerasfleet", mustWork = TRUE)
}

# The core is the part of this package that is written in Python, in inst/python. It is
# imported on first use.
core <- function() {
  the$core <- the$core %||% suspendInterrupts(import_core("kerasfleet.bridge.api"))
  the$core
}

# keras3 is not loaded with this package, since the older keras package cannot
# share a session with it. This tells `R CMD check` that it is needed all the same.
uses_keras3 <- function() keras3::fit

# This is checked in R, since an older Python cannot even parse the core.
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
