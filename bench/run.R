# Runs the cases named as arguments, or all, and prints a table for each. Each case runs in a
# session of its own for each backend. Its figures go to build/bench/, for the vignette.
source("bench/cases.R")
chosen <- commandArgs(trailingOnly = TRUE)
options(width = 160)

on_backend <- function(backend, name) {
  env <- c(callr::rcmd_safe_env(), KERAS_BACKEND = backend)
  figures <- callr::r(timeout = 600, env = env, args = list(name), function(name) {
    source("bench/session.R")
    source("bench/cases.R")
    cases[[name]]$run()
  })
  data.frame(backend, figures)
}

measure <- function(name) {
  case <- cases[[name]]
  rows <- do.call(rbind, lapply(case$backends, on_backend, name))
  defaults <- c(case[c("work", "baseline", "unit", "faster", "within", "race")], devices = 1)
  missing <- setdiff(names(defaults), names(rows))
  rows[missing] <- defaults[missing]
  rows$ratio <- if (is.na(case$faster)) rows$ours / rows$theirs else rows$theirs / rows$ours
  rows$to_fastest <- if (case$race) ave(rows$theirs, rows$devices, FUN = min) / rows$ours else NA
  rows$against <- case$against
  judged <- if (case$against == "fastest") rows$to_fastest else rows$ratio
  rows$met <- if (is.na(case$faster)) judged <= rows$within else judged >= case$faster
  rows$met[rows$devices > 1] <- NA # The targets are for one device.
  cat(sprintf("\n%s, against %s, in %s\n", case$work, case$baseline, case$unit))
  shown <- c("backend", "devices", "ours", "theirs", "ratio", "to_fastest", "met")
  print(rows[shown], digits = 3, row.names = FALSE)
  dir.create("build/bench", showWarnings = FALSE, recursive = TRUE)
  write.csv(rows, sprintf("build/bench/%s.csv", name), row.names = FALSE)
}

invisible(lapply(if (length(chosen)) chosen else names(cases), measure))
