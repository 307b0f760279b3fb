sample_on("jax")

# KERASFLEET_SCRIPTS=1:100 runs the scripts with those seeds, in place of a few.
seeds <- eval(str2lang(Sys.getenv("KERASFLEET_SCRIPTS", "c(sampled(1:23, 1:7), 43)")))

# Breaks off each script in another process, which is only replaced where a script has killed it.
broken_folders <- function(seeds, frame = parent.frame()) {
  folder <- withr::local_tempdir(.local_envir = frame)
  while (length(left <- seeds[!file.exists(file.path(folder, seeds))])) {
    script <- start_script(
      folder = folder,
      {
        use_keras()
        for (seed in !!left) {
          dir.create(as.character(seed))
          tryCatch(
            run_script(random_script(seed), as.character(seed), breaks = TRUE),
            error = \(error) {
              stopifnot(grepl("broken off", conditionMessage(error)))
            }
          )
        }
      },
      packages = "kerasfleet"
    )
    if (!script$finish(60 + 30 * length(left)) %in% c(0, -9)) {
      stop(script$output())
    }
  }
  file.path(folder, seeds)
}

test_that("a script that is broken off anywhere resumes to the unbroken result", {
  use_keras()
  folders <- broken_folders(seeds)
  resumed <- 0
  for (i in seq_along(seeds)) {
    script <- random_script(seeds[[i]])
    resumed <- resumed + any(grepl("^checkpoint", dir(folders[[i]])))
    expect_no_warning(ours <- suppressMessages(run_script(script, folders[[i]])))
    expect_identical(ours, suppressMessages(run_script(script, NULL)), label = deparse1(script))
  }
  expect_gt(resumed, length(seeds) / 2)
})

test_that("a script with one thing changed gets its own result, or a refusal", {
  use_keras()
  for (seed in seeds) {
    script <- changed <- random_script(seed)
    change <- withr::with_seed(seed, sample(script_changes(script), 1))
    changed[names(change)] <- change
    folder <- withr::local_tempdir()
    # Another rate or batch size may hold for the steps that are left.
    breaks <- seed %% 2 && !names(change) %in% c("rate", "rows")
    try(
      suppressMessages(run_script(utils::modifyList(script, list(way = "error")), folder, breaks)),
      TRUE
    )
    ours <- tryCatch(
      suppressMessages(run_script(changed, folder)),
      kerasfleet_error_checkpoint = identity
    )
    if (inherits(ours, "error")) {
      expect_match(conditionMessage(ours), "is of another fit")
      expect_false(identical(change, list(epochs = 4)))
    } else {
      label <- deparse1(c(script, change))
      expect_identical(ours, suppressMessages(run_script(changed, NULL)), label = label)
    }
  }
})
