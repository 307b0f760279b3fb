# Runs the cases named as arguments, or all, and prints a table for each. Each case runs in a
# session of its own for each backend. Its figures go to build/bench/, and a whole run
# on CPUs rewrites bench/results.md.
source("bench/cases.R")
source("bench/map_cases.R")
source("bench/together_cases.R")
source("bench/mlp_cases.R")
source("bench/launcher_cases.R")
source("bench/gpu_cases.R")
source("bench/figures.R")
chosen <- commandArgs(trailingOnly = TRUE)
backends <- strsplit(Sys.getenv("BACKENDS", "tensorflow jax"), " ")[[1]]
if (nzchar(Sys.getenv("PYTHON"))) {
  Sys.setenv(RETICULATE_PYTHON = path.expand(Sys.getenv("PYTHON")))
}
options(width = 160)

on_backend <- function(backend, name) {
  env <- c(callr::rcmd_safe_env(), KERAS_BACKEND = backend)
  figures <- callr::r(timeout = 1800, env = env, args = list(name), function(name) {
    kinds <- c("map", "together", "mlp", "launcher", "gpu")
    for (file in c("session", "cases", paste0(kinds, "_cases"))) {
      source(sprintf("bench/%s.R", file))
    }
    c(cases[[name]]$run(), on_gpu = kerasfleet:::gpu_count() > 0)
  })
  data.frame(backend, figures)
}

measure <- function(name) {
  case <- cases[[name]]
  rows <- do.call(rbind, lapply(intersect(case$backends, backends), on_backend, name))
  defaults <- c(case[c("work", "baseline", "unit", "faster", "within", "race")], devices = 1)
  defaults$is_speedup <- !is.na(case$faster)
  missing <- setdiff(names(defaults), names(rows))
  rows[missing] <- defaults[missing]
  rows$ratio <- ifelse(rows$is_speedup, rows$theirs / rows$ours, rows$ours / rows$theirs)
  rows$to_fastest <- if (case$race) ave(rows$theirs, rows$devices, FUN = min) / rows$ours else NA
  rows$against <- case$against
  judged <- if (case$against == "fastest") rows$to_fastest else rows$ratio
  rows$met <- ifelse(rows$is_speedup, judged >= rows$faster, judged <= rows$within)
  rows$met[rows$devices > 1 | (case$for_gpu & !rows$on_gpu)] <- NA # A target is for one device.
  cat(sprintf("\n%s, on the %s\n", case$work, if (rows$on_gpu[[1]]) "GPU" else "CPU"))
  shown <- c(
    "backend",
    "devices",
    "baseline",
    "unit",
    "ours",
    "theirs",
    "ratio",
    "to_fastest",
    "met"
  )
  print(rows[shown], digits = 3, row.names = FALSE)
  dir.create("build/bench", showWarnings = FALSE, recursive = TRUE)
  write.csv(rows, sprintf("build/bench/%s.csv", name), row.names = FALSE)
}

if (!length(chosen)) {
  has_gpu <- length(kerasfleet:::visible_gpus()) > 0
  is_wanted <- \(case) case$for_gpu == has_gpu && any(case$backends %in% backends)
  chosen <- union(names(Filter(is_wanted, cases)), "epochs")
}
invisible(lapply(chosen, measure))
if (!length(commandArgs(trailingOnly = TRUE)) && length(backends) == 2 && !has_gpu) {
  write_results("build/bench", chosen)
}
