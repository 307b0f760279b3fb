only_on("jax")

example_job <- function(frame = parent.frame()) {
  folder <- withr::local_tempdir(.local_envir = frame)
  file.copy(system.file("examples", c("train.R", "train.sbatch"), package = "kerasfleet"), folder)
  folder
}

submit <- function(slurm, folder, ...) {
  slurm("sbatch", "--parsable", "--output=log", ..., "train.sbatch", wd = folder)
}

log_of <- function(folder) {
  path <- file.path(folder, "log")
  if (file.exists(path)) paste(readLines(path, warn = FALSE), collapse = "\n") else ""
}

await_empty_queue <- function(slurm, seconds = 90) {
  wait_until(function() slurm("squeue", "--noheader") == "", seconds)
}

cancel_in_second_epoch <- function(slurm, folder, ...) {
  job <- submit(slurm, folder, ...)
  wait_until(function() grepl("Epoch 1/4", log_of(folder)))
  slurm("scancel", job)
  await_empty_queue(slurm, 15)
  expect_match(log_of(folder), "Ended by signal 15")
  expect_false(file.exists(file.path(folder, "model.keras")))
}

# Slurm looks at time limits every 30 seconds, so the first run waits in its second epoch.
run_out_of_time <- function(slurm, folder) {
  script <- file.path(folder, "train.R")
  waiting <- quote(
    if (Sys.getenv("SLURM_RESTART_COUNT") == "") {
      # nolint next: object_name_linter.
      assign("Sys.sleep", function(time) {
        base::Sys.sleep(if (parent.frame()$epoch == 2 && parent.frame()$i > 9) 120 else time)
      })
    }
  )
  writeLines(c(deparse(waiting), readLines(script)), script)
  job <- submit(slurm, folder)
  update <- function(...) slurm("scontrol", "update", paste0("JobId=", job), ...)
  wait_until(function() grepl("Epoch 1/4", log_of(folder)))
  update("EndTime=now+80")
  wait_until(function() slurm("squeue", "--noheader", "--format=%T") == "PENDING")
  # Slurm would hold it for two minutes. It refuses a start in the second of the requeue.
  update("TimeLimit=60", "StartTime=now+2")
}

saved_weights <- function(folder) flat_weights(load_model(file.path(folder, "model.keras")))

test_in_full("a job leaves the queue at once, and resumes if cancelled or out of time", {
  use_keras()
  slurm <- local_slurm()
  unbroken <- example_job()
  submit(slurm, unbroken)
  wait_until(function() file.exists(file.path(unbroken, "model.keras")))
  await_empty_queue(slurm, 10)

  broken <- example_job()
  cancel_in_second_epoch(slurm, broken)
  submit(slurm, broken)
  await_empty_queue(slurm)
  expect_match(log_of(broken), "is resumed at epoch")
  expect_identical(saved_weights(broken), saved_weights(unbroken))

  late <- example_job()
  run_out_of_time(slurm, late)
  await_empty_queue(slurm)
  expect_match(log_of(late), "Ended by signal 15.*is resumed at epoch 2.*Epoch 4/4")
  expect_identical(saved_weights(late), saved_weights(unbroken))
})

test_that("a job whose warning comes outside a fit is requeued, and leaves .RData alone", {
  slurm <- local_slurm()
  for (whom in list("--batch", NULL)) {
    folder <- example_job()
    writeLines(c('cat("preparing\\n")', "Sys.sleep(120)"), file.path(folder, "train.R"))
    writeLines("mine", file.path(folder, ".RData"))
    job <- submit(slurm, folder)
    wait_until(function() grepl("preparing", log_of(folder)))
    slurm("scancel", whom, "--signal=USR1", job)
    wait_until(function() grepl("Restarts=1", slurm("scontrol", "show", "job", job)), 30)
    expect_identical(readLines(file.path(folder, ".RData")), "mine")
  }
})

test_in_full("a job that fails is not requeued", {
  slurm <- local_slurm()
  folder <- example_job()
  writeLines('stop("no data")', file.path(folder, "train.R"))
  job <- submit(slurm, folder)
  await_empty_queue(slurm, 30)
  expect_match(slurm("scontrol", "show", "job", job), "JobState=FAILED.*Restarts=0")
})

test_in_full("R in a shell from srun --pty is alone, but an srun from there is a cluster", {
  slurm <- local_slurm()
  folder <- withr::local_tempdir()
  write_script(
    quote({
      writeLines(format(fleet_size()), paste0(commandArgs(TRUE), "-", fleet_rank()))
    }),
    file.path(folder, "size.R"),
    packages = "kerasfleet"
  )
  typed <- c("Rscript size.R shell", "srun --overlap -n 2 Rscript size.R step; exit")
  shown <- slurm("srun", "-n", "2", "--pty", "bash", "--norc", wd = folder, typed = typed)
  files <- dir(folder, "-")
  sizes <- vapply(file.path(folder, files), readLines, "", USE.NAMES = FALSE)
  expect_equal(paste(files, sizes), c("shell-1 1", "step-1 2", "step-2 2"), info = shown)
})

test_in_full("two tasks of srun train one model, and their job resumes on one", {
  use_keras()
  slurm <- local_slurm()
  folder <- example_job()
  cancel_in_second_epoch(slurm, folder, "--ntasks=2")
  expect_length(grep("^Epoch 1/4 - 25 steps", readLines(file.path(folder, "log"))), 1)

  submit(slurm, folder)
  await_empty_queue(slurm)
  expect_match(log_of(folder), "is resumed at epoch.*Epoch 4/4 - 50 steps")
  expect_true(file.exists(file.path(folder, "model.keras")))
})

test_in_full("a map's items run on daemons that are Slurm jobs, and outlive a cancelled one", {
  skip_if_not(nzchar(system.file(package = "mirai")))
  slurm <- local_slurm()
  env <- c(SLURM_CONF = attr(slurm, "settings"))
  expect_script(env = env, packages = c("keras3", "kerasfleet"), {
    jobs <- mirai::cluster_config("sbatch", rscript = file.path(R.home("bin"), "Rscript"))
    mirai::daemons(2, url = paste0("ipc://", tempfile()), remote = jobs, .compute = "jobs")
    train <- function(rate) {
      model <- small_model(optimizer = optimizer_sgd(rate))
      fit_distributed(model, numbers(8, 4), numbers(8, 1), shuffle = FALSE, verbose = 0)
      model
    }
    work <- function(rate) {
      job <- Sys.getenv("SLURM_JOB_ID")
      if (rate == 0.2 && !file.exists("cancelled")) {
        file.create("cancelled")
        system2("scancel", job)
        Sys.sleep(60)
      }
      list(job = job, model = train(rate), trainer = ps::ps_pid(trainer_of()))
    }
    heard <- hearing(fleet_map(c(0.1, 0.2, 0.3), work, .compute = "jobs"))
    expect_match(toString(heard$said), "Starting item 2 again")
    expect_length(unique(lapply(heard$value[2:3], `[`, c("job", "trainer"))), 1)
    expect_identical(system2("squeue", c("-h", "-t", "R", "-o", "%i"), TRUE), heard$value[[2]]$job)
    reference <- small_model(optimizer = optimizer_sgd(0.2))
    fit(reference, numbers(8, 4), numbers(8, 1), shuffle = FALSE, verbose = 0)
    expect_same_weights(heard$value[[2]]$model, reference)
    mirai::daemons(0, .compute = "jobs")
  })
})

test_in_full("the example job script requeues a map", {
  slurm <- local_slurm()
  folder <- example_job()
  write_script(
    path = file.path(folder, "train.R"),
    packages = "kerasfleet",
    quote({
      work <- function(i) {
        cat(i, "\n", file = "started", append = TRUE)
        if (i == 2 && length(readLines("started")) == 2) {
          Sys.sleep(100)
        }
        i
      }
      saveRDS(fleet_map(1:2, work, checkpoint = "kept", seed = 1), "results")
    })
  )
  job <- submit(slurm, folder)
  started <- function() scan(file.path(folder, "started"), quiet = TRUE)
  wait_until(function() file.exists(file.path(folder, "started")) && length(started()) == 2)
  slurm("scancel", "--signal=USR1", job)
  wait_until(function() slurm("squeue", "--noheader", "--format=%T") == "PENDING")
  slurm("scontrol", "update", paste0("JobId=", job), "StartTime=now+2")
  await_empty_queue(slurm)
  expect_match(log_of(folder), "Ended by signal 10 after 1 of 2 items")
  expect_identical(readRDS(file.path(folder, "results")), list(1L, 2L))
  expect_identical(started(), c(1, 2, 2))
})
