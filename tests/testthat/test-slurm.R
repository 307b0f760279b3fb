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
  expect_false(file.exists(file.path(folder, "model.keras")))
}

saved_weights <- function(folder) flat_weights(load_model(file.path(folder, "model.keras")))

test_that("a job leaves the queue at once, and a cancelled one resumes to the same weights", {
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
})

test_that("two tasks of srun train one model, and their job resumes on one", {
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
