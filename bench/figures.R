# Turns the figures of `make bench` into the tables of the documents.

read_figures <- function(folder, names) {
  files <- Filter(file.exists, file.path(folder, paste0(names, ".csv")))
  do.call(rbind, lapply(files, utils::read.csv))
}

# For `vignette("performance")`: how many times as fast as Keras, on one device.
headline_figures <- function(folder) {
  works <- c(
    small = "Small batches from an R generator",
    arrays = "Small batches from arrays",
    images = "Image batches from an R generator",
    convolutions = "Convolutions, bound by compute",
    shuffled = "A shuffled array of 1 GB",
    dataset = "Small batches from a tfdatasets pipeline",
    predict = "Predicting 500,000 rows",
    grid = "Five folds by eight rates, in `with_fleet()`",
    together = "The same 40 fits, by `fit_together()`",
    tuning = 'Tuning in tidymodels, against the engine "keras3"'
  )
  ratios <- function(backend) {
    vapply(names(works), FUN.VALUE = "", function(name) {
      rows <- read_figures(folder, name)
      format(signif(rows$ratio[rows$backend == backend & rows$devices == 1][[1]], 2))
    })
  }
  data.frame(Work = works, TensorFlow = ratios("tensorflow"), JAX = ratios("jax"))
}

# Writes every figure into bench/results.md.
write_results <- function(folder, names) {
  rows <- read_figures(folder, names)
  figure <- function(x) vapply(signif(x, 3), format, "")
  target <- ifelse(rows$is_speedup, paste("at least", rows$faster), paste("at most", rows$within))
  to_fastest <- sprintf(" against Keras on its faster backend, and is %.2f", rows$to_fastest)
  target <- paste0(target, ifelse(rows$against == "fastest", to_fastest, ""))
  table <- data.frame(
    Work = rows$work,
    Backend = c(tensorflow = "TensorFlow", jax = "JAX")[rows$backend],
    Devices = rows$devices,
    kerasfleet = paste(figure(rows$ours), rows$unit),
    Baseline = paste0(rows$baseline, ": ", figure(rows$theirs)),
    Ratio = sprintf("%.2f as %s", rows$ratio, ifelse(rows$is_speedup, "fast", "much")),
    Target = ifelse(is.na(rows$met), "", paste0(ifelse(rows$met, "", "**Missed:** "), target))
  )
  lines <- gsub(" +", " ", knitr::kable(table, "pipe", row.names = FALSE))
  heading <- "# Results\n\n`make bench` writes this file. [README.md](README.md) has the method.\n"
  writeLines(c(heading, gsub("-{4,}", "---", lines)), "bench/results.md")
}
