sample_on("jax")

# KERASFLEET_SCRIPTS=1:100 runs the scripts with those seeds, in place of a few.
seeds <- eval(str2lang(Sys.getenv("KERASFLEET_SCRIPTS", "c(sampled(1:23, 1:7), 43, 75)")))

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
            error = function(error) {
              text <- conditionMessage(error)
              if (!grepl("broken off", text)) stop("Script ", seed, ": ", text)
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

has_checkpoint <- function(folder) any(grepl("^checkpoint", dir(folder)))

copy_of <- function(folder, frame = parent.frame()) {
  copy <- withr::local_tempdir(.local_envir = frame)
  file.copy(dir(folder, full.names = TRUE), copy)
  copy
}

# Returns whether there was a checkpoint that the changed script could have been mistaken for.
expect_own_result_or_refusal <- function(script, folder, change) {
  if (!has_checkpoint(folder)) {
    return(FALSE)
  }
  changed <- replace(script, names(change), change)
  label <- deparse1(c(script, change = change))
  ours <- tryCatch(
    suppressMessages(run_script(changed, folder)),
    kerasfleet_error_checkpoint = identity
  )
  if (inherits(ours, "error")) {
    expect_match(conditionMessage(ours), "is of another fit")
    expect_false(identical(change, list(epochs = 4)), label = label)
  } else {
    expect_identical(ours, suppressMessages(run_script(changed, NULL)), label = label)
  }
  TRUE
}

test_that("a script resumes to its unbroken result, and one with a change never gets that result", {
  folders <- broken_folders(seeds)
  use_keras()
  resumed <- compared <- 0
  for (i in seq_along(seeds)) {
    local_deadline(300)
    script <- random_script(seeds[[i]])
    label <- deparse1(script)
    broken <- copy_of(folders[[i]])
    resumed <- resumed + has_checkpoint(broken)
    unbroken <- suppressMessages(run_script(script, NULL))
    for (run in c("resumed", "loaded")) {
      expect_no_warning(ours <- suppressMessages(run_script(script, folders[[i]])))
      expect_identical(ours, unbroken, label = paste(run, label))
    }
    change <- withr::with_seed(seeds[[i]] + 1000, sample(script_changes(script), 1))
    # Another rate, batch size or generator may hold for the steps that are left.
    is_early <- seeds[[i]] %% 2 && !names(change) %in% c("rate", "rows", "sign", "epochs")
    folder <- if (is_early) broken else folders[[i]]
    compared <- compared + expect_own_result_or_refusal(script, folder, change)
  }
  expect_gt(resumed, length(seeds) / 2)
  expect_gt(compared, length(seeds) * 3 / 4)
})
