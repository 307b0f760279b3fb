only_on("jax")

test_guarantee(
  "same answer",
  "a fit over ssh is the local one, through a cut link and a killed trainer",
  {
    use_keras()
    sshd <- local_sshd()
    withr::local_envvar(A_SECRET = "not for the far machine")
    noted <- withr::local_tempfile()
    hiding <- paste0("PYTHONPATH=", normalizePath(test_path("fixtures", "only-backend")))
    as_here <- "JAX_DISABLE_MOST_OPTIMIZATIONS=true" # See setup.R.
    launcher <- c(
      sshd$command(),
      "env",
      hiding,
      as_here,
      paste0("NOTE_VARIABLES=", noted),
      far_python()
    )
    x <- numbers(9, 4)
    work <- function(control, before = function(i, epoch) NULL) {
      model <- fragile_model()
      fit_here(model, noisy_source(before = before), epochs = 4, seed = 1, control = control)
      list(
        result_of(model),
        evaluate_distributed(model, x, x[, 1], devices = 2, control = control),
        predict_distributed(model, x, batch_size = 4, devices = 2, control = control)
      )
    }
    expected <- work(on_thread())

    far_ones <- list()
    faults <- function(i, epoch) {
      far_ones <<- c(far_ones, if (i == 3) children_of(sshd$process$get_pid()))
      if (i == 3 && epoch == 2) {
        ps::ps_kill(launcher_of())
      }
      if (i == 3 && epoch == 3) ps::ps_kill(trainer_of(sshd$process$get_pid()))
    }
    before <- traces_of_fits()
    heard <- hearing(with_fleet(work(fleet_control(launcher = launcher), faults)))
    expect_identical(heard$value, expected)
    expect_match(toString(heard$said), "was cut off .*\\(link\\).*killed by SIGKILL.*\\(crash\\)")
    expect_true("link" %in% names(fit_report()$timing))
    expect_false("A_SECRET" %in% readLines(noted))
    expect_setequal(traces_of_fits()$files, c(before$files, basename(noted)))
    expect_identical(traces_of_fits()[1:3], before[1:3])
    wait_until(\() all(vapply(far_ones, has_ended, TRUE)), 10)
  }
)

test_that("a launcher that cannot train is refused soon, with the cause and the fix", {
  use_keras()
  sshd <- local_sshd()
  model <- small_model()
  before <- length(children_of())
  refused <- function(launcher, text, ...) {
    control <- fleet_control(launcher = launcher, ...)
    error <- tryCatch(
      suppressMessages(fit_here(model, cycling(), control = control)),
      error = identity
    )
    expect_s3_class(error, "kerasfleet_error_launcher")
    expect_match(conditionMessage(error), text)
    expect_length(children_of(), before)
  }
  with_jax <- function(code) {
    folder <- withr::local_tempdir(.local_envir = parent.frame())
    writeLines(code, file.path(folder, "jax.py"))
    writeLines(code, file.path(folder, "tensorflow.py"))
    c("env", paste0("PYTHONPATH=", folder), far_python())
  }
  install <- paste0("pip install .*==", reticulate::import(config_backend())$`__version__`)
  refused("ssh gpu-box python3", "`ssh gpu-box python3` was not found.*each word apart")
  refused(c(sshd$command("stranger"), "python3"), "refused its login.*Permission denied.*agent")
  refused(c(sshd$command(), "no-such-python"), "did not find a program.*no-such-python")
  refused(c(append(sshd$command(), "-tt", 1), far_python()), "opens a terminal")
  refused(c(sshd$command(), "bash", "-lc", far_python()), "without the arguments.*`before`")
  refused(c("bash", "-c", far_python()), "without the arguments")
  refused(c(sshd$command(), "bash"), "does not end in Python")
  refused(sshd$command(), "does not end in Python")
  refused(c("bash", "-c", "bash"), "does not end in Python")
  refused(c(sshd$command(), "/my own/python"), "`/my own/python` split at its space.*shQuote")
  refused(c("sh", "-c", "printf 'Password: ' >&2; sleep 60"), "asks for a password")
  refused(c("sh", "-c", "sleep 60"), "started no Python within", startup_timeout = 1)
  refused(c("sh", "-c", "echo broken >&2; exit 3"), "exited with status 3.*broken")
  absent <- with_jax("raise ModuleNotFoundError(name = __name__)")
  refused(absent, paste0("cannot import.* is not installed.*", install))
  numpy <- reticulate::import("numpy")$`__version__`
  broken <- with_jax("raise AttributeError('broken')")
  refused(broken, paste0("[0-9] is installed, .* with NumPy ", numpy, ".*broken.*force-reinstall"))
  folder <- sub("PYTHONPATH=", "", broken[[2]])
  dir.create(info <- file.path(folder, "numpy-99.0.dist-info"))
  writeLines(c("Name: numpy", "Version: 99.0"), file.path(info, "METADATA"))
  writeLines("numpy", file.path(info, "top_level.txt"))
  refused(broken, paste0('with NumPy 99.0.*pip install "numpy==', numpy, '"$'))
  refused(with_jax("__version__ = '0.4.1'"), paste0("has .* 0.4.1, which cannot run.*", install))
  expect_identical(steps_taken(model), 0L)

  expect_error(fleet_control(launcher = list("ssh")), class = "kerasfleet_error_argument")
  expect_error(fleet_control("session", launcher = "python3"), class = "kerasfleet_error_argument")
  withr::local_envvar(
    TF_CONFIG = '{"cluster": {"worker": ["localhost:1", "localhost:2"]},
                                    "task": {"type": "worker", "index": 0}}'
  )
  control <- fleet_control(launcher = far_python())
  expect_error(fit_here(model, cycling(), control = control), "worker of a cluster.*`launcher`")
})

test_that("a slow generator is no silence, but a frozen link is, and no stall", {
  use_keras()
  local_deadline(90)
  reference <- fragile_model()
  fit_here(reference, noisy_source(), epochs = 3, seed = 1, devices = 1)
  expected <- result_of(reference)
  trainers <- list()
  faults <- function(i, epoch) {
    if (i == 1 && epoch == 2) {
      until <- elapsed() + 4
      while (elapsed() < until) {
        leave_garbage(0)
      }
    }
    if (i == 1 && epoch == 3) {
      trainers <<- list(trainer_of())
      ps::ps_suspend(launcher_of())
    }
  }
  model <- fragile_model()
  control <- fleet_control(launcher = slow_link(), worker_timeout = 3, step_timeout = 1)
  suppressMessages(fit_here(
    model,
    noisy_source(before = faults),
    epochs = 3,
    seed = 1,
    devices = 1,
    control = control
  ))
  expect_identical(result_of(model), expected)
  expect_identical(fit_report()$incidents[c("step", "kind")], data.frame(step = 13L, kind = "link"))
  expect_true(has_ended(trainers[[1]]))
})

test_in_full("a far trainer ends when its session is silent, and nothing outlives a killed R", {
  script <- start_script(
    env = c(SLOW_LINK = normalizePath(test_path("fixtures", "slow_link.py"))),
    {
      batches <- cycling()
      said <- callback_lambda(on_epoch_end = \(epoch, logs) message("trained"))
      notice <- "srun: job 7 queued and waiting for resources"
      queue <- sprintf("if [ -e seen ]; then echo %s >&2; sleep 600; fi", notice)
      launcher <- c("sh", "-c", paste(queue, '; touch seen; exec "$@"'), "sh", slow_link())
      control <- fleet_control(launcher = launcher, worker_timeout = 2)
      fit_distributed(
        small_model(),
        batches,
        steps_per_epoch = 50,
        epochs = 1e6,
        callbacks = said,
        control = control,
        verbose = 0
      )
    }
  )
  script$await("trained")
  trainer <- trainer_of(script$pid)
  script$process$suspend()
  wait_until(\() has_ended(trainer), 20)
  script$process$resume()
  script$await("It says: srun: job 7 queued")
  children <- children_of(script$pid)
  expect_gt(length(children), 1)
  script$process$signal(ps::signals()$SIGKILL)
  wait_until(\() all(vapply(children, has_ended, TRUE)), 10)
})

test_in_full("srun's queue is waited for, can be left, and a job's end loses no step", {
  slurm <- local_slurm()
  blocker <- slurm("sbatch", "--parsable", "--exclusive", "--wrap", "sleep 600")
  wait_until(\() slurm("squeue", "-ho", "%t") == "R")
  script <- start_script(env = c(SLURM_CONF = attr(slurm, "settings")), {
    control <- fleet_control(launcher = c("srun", "--ntasks=2", far_python()), startup_timeout = 30)
    train <- function(model, control, before = function(i, epoch) NULL) {
      fit_distributed(model, noisy_source(before = before), epochs = 3, seed = 1, control = control)
      result_of(model)
    }
    model <- fragile_model()
    tryCatch(train(model, control), interrupt = \(condition) message("left the queue"))
    wait_until(\() length(system2("squeue", "-h", stdout = TRUE)) == 1)
    message("queueing again")
    found <- train(model, control, function(i, epoch) {
      if (i == 2 && epoch == 2) system2("scancel", "--partition=main")
    })
    stopifnot(identical(fit_report()$incidents$kind, "link"))
    stopifnot(identical(found, train(fragile_model(), on_thread())))
  })
  script$await("queued and waiting")
  signal_group(script$pid, tools::SIGINT)
  script$await("queueing again")
  slurm("scancel", blocker)
  script$await("2 tasks, and only one is used")
  expect_script_succeeds(script)
  wait_until(\() slurm("squeue", "-h") == "", 30)
})

test_in_full("a launcher needs nothing that Windows lacks, and serves tidymodels too", {
  expect_script_succeeds(start_script({
    train_on_each(small_model(), some_batches(2)) # The backend has then imported all that it needs.
    reticulate::import_from_path("like_windows", !!normalizePath(test_path("fixtures")))$withhold()
    reference <- small_model()
    model <- small_model()
    x <- numbers(4096, 4)
    fit_here(reference, x, x[, 1], epochs = 2, batch_size = 512, seed = 1, devices = 1)
    local <- mlp_fit(mpg ~ ., mtcars, epochs = 3)
    control <- fleet_control(launcher = far_python())
    fit_here(model, x, x[, 1], epochs = 2, batch_size = 512, seed = 1, control = control)
    expect_same_weights(model, reference)
    stopifnot(length(fit_report()$devices) == 2)
    far <- mlp_fit(mpg ~ ., mtcars, epochs = 3, engine = list(control = control))
    stopifnot(identical(predict(far, mtcars), predict(local, mtcars)), !length(children_of()))
  }))
})

test_in_full("the doctor reports a link's delay and bandwidth, and why a launcher fails", {
  use_keras()
  doctor <- function(launcher) {
    utils::capture.output(found <- fleet_doctor(launcher = launcher))
    split(found, found$check)
  }
  found <- doctor(slow_link(40, 50))
  figures <- as.numeric(regmatches(found$Link$detail, gregexpr("[0-9.]+", found$Link$detail))[[1]])
  expect_gte(figures[[1]], 40)
  expect_true(all(figures[2:3] > 0 & figures[2:3] <= 55))
  expect_identical(found$`A short fit`$verdict, "ok")

  found <- doctor("no-such-command")
  expect_match(paste(found$Launcher$detail, found$Launcher$fix), "not found.*PATH")
  expect_identical(c(found$Launcher$verdict, found$`A short fit`$verdict), c("failed", "skipped"))
})
