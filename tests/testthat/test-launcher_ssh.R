only_on("jax")

# The weights after a short fit with this `launcher`, or else here.
weights_by <- function(launcher = NULL, ...) {
  model <- small_model()
  x <- numbers(16, 4)
  control <- if (is.null(launcher)) on_thread() else fleet_control(launcher = launcher, ...)
  fit_here(model, x, x[, 1], epochs = 2, batch_size = 4, seed = 1, devices = 1, control = control)
  flat_weights(model)
}

expect_launcher_error <- function(launcher, text, ...) {
  code <- rlang::quo(suppressMessages(weights_by(launcher, ...)))
  testthat::expect_error(rlang::eval_tidy(code), text, class = "kerasfleet_error_launcher")
}

installed_on <- function(far) {
  basename(Sys.glob(file.path(far$home, ".cache", "kerasfleet", "*-python-*")))
}

test_guarantee("same answer", "an empty account sets itself up, once, and gives a local fit", {
  use_keras()
  far <- local_far_account()
  # The set-up takes longer than `startup_timeout`.
  slow <- sprintf('[ "$1" = venv ] && sleep 21; exec %s "$@"', Sys.which("uv"))
  is_slow <- on_jax() && !is_sample()
  if (is_slow) {
    write_program(file.path(far$bin, "uv"), slow)
  }
  heard <- hearing(weights_by(launcher_ssh("gpu-box"), startup_timeout = if (is_slow) 20 else 600))
  expect_equal(heard$value, weights_by(), tolerance = 1e-6)
  version <- reticulate::import(config_backend())$`__version__`
  said <- paste(heard$said, collapse = "\n")
  expect_match(said, paste0("Installing [a-z]+==", version, " numpy==.*my home/.cache/kerasfleet"))
  expect_match(said, "Installed [0-9]+ packages")
  expect_identical(far$files(), ".cache")
  expect_identical(dir(file.path(far$home, ".cache"), all.files = TRUE, no.. = TRUE), "kerasfleet")
  wait_until(\() !length(far$processes()), 10)

  if (on_jax()) {
    # A later start needs neither uv nor a package. Login scripts may print, and read.
    unlink(c(far$wheels, file.path(far$bin, "uv")), recursive = TRUE)
    writeLines("echo hello; read answer; head -n 20 >/dev/null", file.path(far$home, ".bashrc"))
    writeLines("echo again; cat; greet() { echo $1 >greeted; }", file.path(far$home, ".profile"))
    again <- hearing(weights_by(launcher_ssh("gpu-box", before = "greet 'it is me!'")))
    expect_identical(again$value, heard$value)
    expect_false("kerasfleet_message_installing" %in% names(again$said))
    expect_identical(readLines(file.path(far$home, "greeted")), "it is me!")
  }
})

test_that("a Slurm job gets its options, after a set-up on the login node", {
  use_keras()
  slurm <- local_slurm()
  far <- local_far_account(c(SLURM_CONF = attr(slurm, "settings")))
  writeLines('module() { export LOADED="$2"; }', file.path(far$home, ".profile"))
  write_program(prolog <- file.path(far$bin, "prolog"), "echo $LOADED >loaded")
  launcher <- launcher_slurm(
    gpus = 4,
    time = "2:00:00",
    via = "login",
    before = "module load cuda",
    options = c("--comment", "it's $(touch made) here", "--ntasks=2", "--task-prolog", prolog)
  )
  with_fleet({
    found <- suppressMessages(weights_by(launcher))
    job <- slurm("scontrol", "show", "job", slurm("squeue", "-ho", "%i"))
    expect_identical(readLines(file.path(far$home, "loaded")), "cuda")
  })
  expect_equal(found, weights_by(), tolerance = 1e-6)
  parts <- c("TimeLimit=02:00:00", "NumTasks=1 ", "gpu:4", "Comment=it's $(touch made) here")
  expect_all_true(vapply(parts, grepl, TRUE, job, fixed = TRUE))
  expect_match(installed_on(far), "cuda12$")
  expect_setequal(far$files(), c(".cache", ".profile", "loaded"))
  wait_until(\() slurm("squeue", "-h") == "", 30)

  # A job leaves the queue with its session, though ssh sends it no signal.
  slurm("sbatch", "--exclusive", "--wrap", "sleep 600")
  wait_until(\() slurm("squeue", "-ho", "%t") == "R")
  heard <- hearing(weights_by(launcher, time_limit = 12, startup_timeout = 8))
  expect_match(toString(heard$said), "queued and waiting")
  wait_until(\() slurm("squeue", "-ho", "%t") == "R" && !length(far$processes()), 20)

  withr::local_envvar(SLURM_CONF = attr(slurm, "settings"))
  expect_launcher_error(launcher_slurm(9, python = far_python()), "refused its job.*sinfo")
})

test_in_full("a map's fits run on several machines, and outlive the loss of one", {
  use_keras()
  far <- local_far_account()
  score <- function(rate) {
    model <- keras3::keras_model_sequential(2) |> keras3::layer_dense(1)
    keras3::compile(model, keras3::optimizer_sgd(rate), "mse")
    try(fit_distributed(model, diag(2), 1:2, epochs = 3, verbose = 0), silent = TRUE)
    list(keras3::get_weights(model), "link" %in% names(fit_report()$timing))
  }
  rates <- 1:5 / 10
  launchers <- lapply(c("gpu-1", "gpu-2"), launcher_ssh, before = "echo >>logins")
  before <- length(children_of())
  expected <- lapply(fleet_map(rates, score, seed = 1), \(its) list(its[[1]], TRUE))
  found <- suppressMessages(fleet_map(rates, score, seed = 1, .launchers = launchers))
  expect_equal(found, expected, tolerance = 1e-6)
  expect_length(readLines(file.path(far$home, "logins")), 2)
  # Both have set up at once, and one's Python was kept.
  expect_length(installed_on(far), 1)
  expect_length(dir(file.path(far$home, ".cache", "kerasfleet", "builds")), 1)
  expect_length(children_of(), before)

  launchers[[2]] <- launcher_ssh("gpu-2", before = "false")
  heard <- hearing(fleet_map(rates, score, seed = 1, .launchers = launchers))
  expect_identical(heard$value, found)
  expect_match(heard$said[["kerasfleet_warning_launcher"]], "launchers[[2]]", fixed = TRUE)
  expect_error(
    fleet_map(rates, score, .launchers = launchers[2]),
    "could not run its `before`",
    class = "kerasfleet_error_launcher"
  )
})

test_that("a set-up that fails or is broken off says why, and leaves a cache that works", {
  use_keras()
  far <- local_far_account()
  builds <- function() dir(file.path(far$home, ".cache", "kerasfleet", "builds"))
  first <- sprintf("PATH=%s:$PATH", far$bin)
  box <- launcher_ssh("gpu-box", before = first)
  uv <- file.path(far$bin, "uv")

  write_program(uv, c("echo $$ >pid", "exec sleep 600"))
  suppressMessages(weights_by(box, time_limit = 8))
  wait_until(\() !length(builds()), 10)
  wait_until(\() !as.integer(readLines(file.path(far$home, "pid"))) %in% ps::ps_pids(), 10)
  write_program(uv, c("echo 'No space left on device (os error 28)' >&2", "exit 2"))
  expect_launcher_error(box, "no room.*os error 28.*XDG_CACHE_HOME")
  unlink(uv)
  no_index <- launcher_ssh("gpu-box", before = c(first, "unset PIP_FIND_LINKS"))
  expect_launcher_error(no_index, "found no uv.*run: curl")
  no_index <- launcher_ssh("gpu-box", before = c(first, "unset UV_FIND_LINKS"))
  expect_launcher_error(no_index, "could not set up its Python.*No solution")
  expect_length(installed_on(far), 0)

  # The cards decide on CUDA. These are not real, so the backend is then refused.
  with_cards <- function(driver, capability) {
    answers <- c(driver_version = driver, compute_cap = capability, memory = "9, 9, Default")
    cases <- sprintf("*%s*) echo '%s';;", names(answers), answers)
    write_program(file.path(far$bin, "nvidia-smi"), c("case $1 in", cases, "esac"))
    box
  }
  expect_launcher_error(with_cards("470.1", "8.0"), "too old for CUDA 12")
  expect_launcher_error(with_cards("580.6", "9.0"), "1 GPU.*can use none.*remove .*cuda13 on")
  expect_launcher_error(with_cards("580.6", "7.0"), "remove .*cuda12 on")
  plugins <- Sys.glob(file.path(far$home, ".cache/kerasfleet/*-python-*/lib/*/*/with_*"))
  expect_identical(basename(plugins), paste0("with_cuda", 12:13, "-1.dist-info"))
  unlink(file.path(far$bin, "nvidia-smi"))

  # This file stands for the library of a Python that uv has downloaded.
  dir.create(downloaded <- file.path(far$home, ".cache", "kerasfleet", "python"), FALSE)
  file.create(file.path(downloaded, "module.py"))
  expect_equal(suppressMessages(weights_by(box)), weights_by(), tolerance = 1e-6)
  expect_length(dir(downloaded, "^module.*pyc$", recursive = TRUE), 1)
})

test_that("only `before` is code, and a host must be known and alive", {
  use_keras()
  far <- local_far_account()
  odd <- "it's a $(touch made) \"python\" \\ %s !é"
  write_program(file.path(far$home, odd), sprintf('exec %s "$@"', far_python()))
  found <- suppressMessages(weights_by(launcher_ssh("gpu-box", python = paste0("~/", odd))))
  expect_equal(found, weights_by(), tolerance = 1e-6)
  expect_length(far$files(), 1)

  expect_launcher_error(launcher_ssh("box", options = c("-o", "HostKeyAlias new")), "host's key")
  closed <- launcher_ssh("box", options = c("-p", local_ports(1)))
  expect_launcher_error(closed, "could not reach its host")
  expect_launcher_error(launcher_ssh("box", options = c("-v", "touch made")), "launcher_ssh")
  expect_launcher_error(launcher_ssh("box", python = "absent"), "did not find a program")
  expect_length(far$files(), 1)

  refused <- function(code) expect_error(code, class = "kerasfleet_error_argument")
  for (host in list("-oProxyCommand=x", "a b", "a;b", "$(x)@a", "a\n", NA, c("a", "b"))) {
    refused(launcher_ssh(host))
    refused(launcher_slurm(via = host))
  }
  for (options in list("touch", c("-p", "1", "touch"), c("--mem=1", "touch"), "--", list("-v"))) {
    refused(launcher_slurm(options = options))
  }
  refused(launcher_ssh("a", python = "-c"))
  refused(launcher_ssh("a:2222"))
  refused(launcher_slurm(options = "--partition=gpu --mem=32G"))
  expect_identical(
    launcher_slurm(options = "--gres=gpu:2")[c("job", "has_gpus")],
    list(job = list("--gres=gpu:2"), has_gpus = TRUE)
  )
  refused(launcher_slurm(gpus = -1))
  refused(launcher_slurm(time = "1; touch made"))
  refused(fleet_map(1, identity, .launchers = c("ssh", "a", "python")))
  refused(fleet_map(1, identity, .launchers = launcher_ssh("a"), devices = 2))
  shown <- launcher_slurm("a100:2", as.difftime(2, units = "hours"), options = c("-p", "gpu"))
  expect_output(print(shown), "-pgpu --gpus-per-node=a100:2 --time=120")
  expect_output(print(fleet_control(launcher = shown)), "launcher +launcher_slurm\\(\\)")
})

test_in_full("a link that is lost for good says what the model and the checkpoint hold", {
  use_keras()
  gone <- withr::local_tempfile()
  launcher <- c("sh", "-c", sprintf('test ! -e %s && exec "$@"', gone), "sh", far_python())
  control <- fleet_control(launcher = launcher, startup_timeout = 20)
  train <- function(model, control, before = function(i, epoch) NULL) {
    source <- noisy_source(before = before)
    fit_here(
      model,
      source,
      epochs = 3,
      seed = 1,
      devices = 1,
      checkpoint = folder,
      control = control
    )
    result_of(model)
  }
  cut <- function(i, epoch) {
    if (i == 1 && epoch == 3 && file.create(gone)) ps::ps_kill(launcher_of())
  }
  folder <- withr::local_tempfile()
  model <- fragile_model()
  heard <- hearing(tryCatch(train(model, control, cut), error = identity))
  expect_s3_class(heard$value, "kerasfleet_error_launcher")
  expect_match(
    conditionMessage(heard$value),
    "was lost, and could not be made again.*holds 12 step.*2 epoch.*checkpoint in .*call again"
  )
  expect_identical(steps_taken(model), 12L)
  expect_no_match(toString(heard$said), "no work is lost")
})
