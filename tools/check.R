# Builds the tarball and runs `R CMD check --as-cran` on it twice: with this
# environment's Python, and with no Python at all. Neither may start one.
folder <- tempfile("check")
dir.create(folder)
tarball <- pkgbuild::build(".", folder, manual = FALSE, quiet = TRUE)

# Stands in for every Python, and leaves a mark if it is run.
decoy <- file.path(folder, "python")
writeLines(c("#!/bin/sh", paste("touch", shQuote(paste0(decoy, ".ran"))), "exit 127"), decoy)
Sys.chmod(decoy, "755")

# What a first submission, or a check without a network, is always told.
expected_notes <- "CRAN incoming feasibility|future file timestamps"

passes <- function(name, python) {
  result <- rcmdcheck::rcmdcheck(
    tarball,
    args = c("--as-cran", "--no-manual"),
    quiet = TRUE,
    timeout = 600,
    env = c(NOT_CRAN = "", RETICULATE_PYTHON = python, `_R_CHECK_CRAN_INCOMING_REMOTE_` = "false")
  )
  notes <- grep(expected_notes, result$notes, value = TRUE, invert = TRUE)
  problems <- c(result$errors, result$warnings, notes, if (result$timeout) "It timed out.")
  cat(sprintf("R CMD check %s: %d problem(s)", name, length(problems)), problems, sep = "\n")
  cat(
    utils::tail(
      grep("FAIL.*PASS", unlist(strsplit(result$test_output[[1]], "\n")), value = TRUE),
      1
    ),
    "\n"
  )
  !length(problems)
}

ok <- c(
  passes("with TensorFlow", Sys.which("python")[[1]]),
  passes("without Python", decoy)
)
if (file.exists(paste0(decoy, ".ran"))) {
  stop("The check started Python.")
}
if (any(grepl("__pycache__", utils::untar(tarball, list = TRUE)))) {
  stop("The tarball has Python's bytecode.")
}
quit(status = as.integer(!all(ok)))
