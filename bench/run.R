# Runs the cases named as arguments, each in a session of its own, and prints a table.
# With no arguments it runs all, and also writes build/bench.csv for the vignette.
cases <- source("bench/cases.R")$value
chosen <- commandArgs(trailingOnly = TRUE)

measure <- function(name) {
  case <- cases[[name]]
  figures <- callr::r(timeout = 1200, args = list(name), function(name) {
    source("bench/measure.R")
    source("bench/cases.R")
    cases[[name]]$run()
  })
  is_speedup <- !is.na(case$faster)
  ratio <- if (is_speedup) figures[[1]] / figures[[2]] else figures[[2]] / figures[[1]]
  met <- if (is_speedup) ratio >= case$faster else ratio <= case$within
  cat(sprintf(
    "%-44s %8.3g against %8.3g %-7s %5.2f times %s %s\n",
    case$work,
    figures[[2]],
    figures[[1]],
    case$unit,
    ratio,
    if (is_speedup) "as fast" else "as much",
    if (isFALSE(met)) "MISSED" else ""
  ))
  data.frame(case[names(case) != "run"], theirs = figures[[1]], ours = figures[[2]], ratio, met)
}

results <- do.call(rbind, lapply(if (length(chosen)) chosen else names(cases), measure))
if (!length(chosen)) {
  write.csv(results, "build/bench.csv", row.names = FALSE)
}
