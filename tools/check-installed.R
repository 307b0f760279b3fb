# Uses the package as its users get it: from the tarball and from a git URL, in an
# empty and then read-only library whose path has a space, away from the checkout.
root <- getwd()
folder <- tempfile("installed")
dir.create(folder)
tarball <- pkgbuild::build(root, folder, manual = FALSE, quiet = TRUE)
setwd(folder)

run <- function(what, command, arguments, library_dir = NULL) {
  env <- c(
    "current",
    NOT_CRAN = "true",
    R_LIBS = paste(c(library_dir, .libPaths()), collapse = ":")
  )
  # Users do not have this set, and the package must not depend on it.
  env[["PYTHONDONTWRITEBYTECODE"]] <- ""
  result <- processx::run(
    command,
    arguments,
    env = env,
    timeout = 600,
    error_on_status = FALSE,
    stderr_to_stdout = TRUE
  )
  if (!identical(result$status, 0L)) {
    stop(what, " failed:\n", result$stdout, call. = FALSE)
  }
  cat("ok:", what, "\n")
}

readme <- readLines(file.path(root, "README.md"))
fences <- grep("^```", readme)
start <- grep("^library\\(keras3\\)", readme)[[1]]
writeLines(readme[start:(min(fences[fences > start]) - 1)], "readme.R")

try_library <- function(name, install) {
  library_dir <- file.path(folder, name)
  dir.create(library_dir)
  run(paste("installing the", name), "Rscript", c("-e", install), library_dir)
  stopifnot(dir.exists(file.path(library_dir, "kerasfleet")))
  # Root can write all the same, so the files are compared too.
  contents <- function() tools::md5sum(dir(library_dir, recursive = TRUE, full.names = TRUE))
  before <- contents()
  system2("chmod", c("-R", "a-w", shQuote(library_dir)))
  on.exit(system2("chmod", c("-R", "u+w", shQuote(library_dir))))
  run("the README's example", "Rscript", "readme.R", library_dir)
  stopifnot(identical(contents(), before))
  library_dir
}

from_git <- 'remotes::install_git("file://%s", git = "external", dependencies = FALSE)'
invisible(try_library("git library", sprintf(from_git, root)))
library_dir <- try_library(
  "tarball library",
  sprintf('install.packages("%s", repos = NULL)', tarball)
)

for (page in dir(file.path(root, "man"), full.names = TRUE)) {
  tools::Rd2ex(page, paste0("example-", basename(page)))
}
examples <- 'library(kerasfleet); for (file in dir(pattern = "^example-")) source(file)'
run("the help pages' examples", "Rscript", c("-e", examples), library_dir)

run("building a package that imports it", "R", c("CMD", "build", file.path(root, "tools/importer")))
run(
  "that package's check",
  "R",
  c("CMD", "check", "--no-manual", "importer_1.0.tar.gz"),
  library_dir
)
stopifnot("Status: OK" %in% readLines("importer.Rcheck/00check.log"))
