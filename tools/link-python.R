# Without conda: has reticulate provide Python, with the development tools, and
# puts them into the folder given as the only argument. Run by tools/with-env.
bin <- commandArgs(trailingOnly = TRUE)[[1]]
loadNamespace("keras3")
reticulate::py_require(c(
  "keras>=3.10",
  "numpy<2.6", # As in R/kerasfleet-package.R.
  "jax",
  "flatbuffers",
  "cryptography",
  "tf-keras",
  "tensorboard",
  "pytest",
  "pytest-timeout",
  "hypothesis",
  "ruff",
  "mypy",
  "jupyter_client",
  "psutil"
))
python <- reticulate::py_config()$python

for (tool in c("python", "ruff", "mypy")) {
  module <- if (tool == "python") "" else paste("-m", tool)
  path <- file.path(bin, tool)
  writeLines(c("#!/bin/sh", paste("exec", shQuote(python), module, '"$@"')), path)
  Sys.chmod(path, "755")
}
