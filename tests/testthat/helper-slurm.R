# Starts a one-node Slurm of its own on the loopback interface, until `frame` ends.
# Returns a function that runs one of Slurm's commands there: in a terminal, if lines
# are to be `typed`. Its attribute `settings` is the value for SLURM_CONF.
local_slurm <- function(frame = parent.frame()) {
  testthat::skip_on_cran()
  withr::local_path(c("/usr/sbin", "/sbin"), action = "suffix", .local_envir = frame)
  programs <- Sys.which(c("munged", "slurmctld", "slurmd", "sbatch"))
  testthat::skip_if_not(all(nzchar(programs)), "Slurm is not installed")
  folder <- withr::local_tempdir(.local_envir = frame)
  at <- function(name) file.path(folder, name)
  writeBin(charToRaw(strrep(basename(folder), 8)), at("key"))
  Sys.chmod(at("key"), "600")
  writeLines(slurm_settings(folder, local_ports(2, frame)), at("slurm.conf"))
  file.symlink("/dev/null", at(paste0("card", 0:3))) # Slurm takes these for GPUs.
  writeLines(paste0("Name=gpu File=", at("card[0-3]")), at("gres.conf"))
  env <- child_env(
    SLURM_CONF = at("slurm.conf"),
    R_USER_CONFIG_DIR = folder,
    KERASFLEET_TRUSTED_NETWORK = "true"
  )

  daemon <- function(program, ...) {
    process <- processx::process$new(
      program,
      c(...),
      env = env,
      stdout = at(program),
      stderr = "2>&1"
    )
    withr::defer(end_r(process), frame)
  }
  files <- c(socket = "munge", `key-file` = "key", `pid-file` = "pid", `seed-file` = "seed")
  daemon("munged", "--foreground", "--force", paste0("--", names(files), "=", at(files)))
  wait_until(function() file.exists(at("munge")))
  daemon("slurmctld", "-D")
  daemon("slurmd", "-D", "-N", "localhost")

  slurm <- function(command, ..., wd = folder, typed = NULL) {
    if (!is.null(typed)) {
      return(type_in_terminal(typed, command, c(...), env = env, wd = wd))
    }
    run <- processx::run(
      command,
      c(...),
      env = env,
      wd = wd,
      timeout = 180,
      error_on_status = FALSE
    )
    if (identical(run$status, 0L)) trimws(run$stdout) else stop(run$stdout, run$stderr)
  }
  wait_until(function() identical(try(slurm("sinfo", "-ho", "%t"), silent = TRUE), "idle"))
  withr::defer(slurm("scancel", "--signal=KILL", "--full", "--partition=main"), frame)
  structure(slurm, settings = at("slurm.conf"))
}

type_in_terminal <- function(lines, ...) {
  process <- processx::process$new(..., pty = TRUE)
  withr::defer(end_r(process))
  process$write_input(paste0(lines, "\n", collapse = ""))
  shown <- NULL
  wait_until(function() {
    # To read a terminal that has closed is an error.
    shown <<- c(shown, tryCatch(process$read_output(), error = function(e) NULL))
    !process$is_alive()
  })
  paste(shown, collapse = "")
}

slurm_settings <- function(folder, ports) {
  user <- Sys.info()[["effective_user"]]
  settings <- c(
    ClusterName = "test",
    SlurmctldHost = paste0(sub("[.].*", "", Sys.info()[["nodename"]]), "(127.0.0.1)"),
    SlurmctldPort = ports[[1]],
    SlurmdPort = ports[[2]],
    FirstJobId = 100L * ports[[1]], # Workers choose their port by the job's id.
    SlurmUser = user,
    SlurmdUser = user,
    AuthInfo = paste0("socket=", folder, "/munge"),
    CommunicationParameters = "NoCtldInAddrAny,NoInAddrAny",
    ProctrackType = "proctrack/linuxproc",
    TaskPlugin = "task/none",
    MpiDefault = "none",
    SelectType = "select/cons_tres",
    SlurmdParameters = "config_overrides",
    MailProg = "/bin/true",
    SchedulerParameters = "batch_sched_delay=0",
    ReturnToService = 2,
    StateSaveLocation = folder,
    SlurmdSpoolDir = folder,
    SlurmctldPidFile = file.path(folder, "slurmctld.pid"),
    SlurmdPidFile = file.path(folder, "slurmd.pid"),
    GresTypes = "gpu",
    NodeName = "localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:4",
    PartitionName = "main Nodes=localhost Default=YES State=UP"
  )
  paste0(names(settings), "=", settings)
}
