# Launchers whose far machine is this one.

far_python <- function() reticulate::py_exe()

# The words that have a launcher's Python run behind a slow link.
slow_link <- function(milliseconds = 2, megabits = 1000) {
  script <- Sys.getenv("SLOW_LINK") # A test's script does not know where the fixtures are.
  script <- if (nzchar(script)) script else testthat::test_path("fixtures", "slow_link.py")
  c(far_python(), normalizePath(script), milliseconds, megabits, far_python())
}

# The launcher's own process, which is the session's child.
launcher_of <- function(pid = Sys.getpid()) {
  is_launcher <- function(process) {
    tryCatch(ps::ps_ppid(process) == pid && "-q" %in% ps::ps_cmdline(process), error = \(e) FALSE)
  }
  Find(is_launcher, children_of(pid))
}

# Starts an sshd of its own on the loopback address, until `frame` ends. Returns its `process`, and
# the words of the `command` that logs in there with a `key`. Each login prints a banner, and then
# runs the shell code `login`. `config` is a file for `ssh -F`, in which any name means this sshd.
local_sshd <- function(frame = parent.frame(), login = 'eval "exec $SSH_ORIGINAL_COMMAND"') {
  testthat::skip_on_cran()
  programs <- Sys.which(c("sshd", "ssh", "ssh-keygen"))
  testthat::skip_if_not(all(nzchar(programs)), "OpenSSH is not installed")
  folder <- withr::local_tempdir(.local_envir = frame)
  at <- function(name) file.path(folder, name)
  for (key in c("host", "user", "stranger")) {
    processx::run("ssh-keygen", c("-q", "-t", "ed25519", "-N", "", "-f", at(key)), timeout = 20)
  }
  port <- local_ports(1, frame)
  settings <- c(
    ListenAddress = paste0("127.0.0.1:", port),
    HostKey = at("host"),
    AuthorizedKeysFile = at("user.pub"),
    PidFile = "none",
    StrictModes = "no",
    PasswordAuthentication = "no",
    KbdInteractiveAuthentication = "no",
    ForceCommand = paste("printf 'Welcome, with no end of line';", login)
  )
  writeLines(paste(names(settings), settings), at("settings"))
  # Under root, sshd needs a user and a folder of the system's, which a test must not make.
  check <- processx::run(programs[[1]], c("-t", "-f", at("settings")), FALSE, timeout = 20)
  testthat::skip_if(grepl("privilege separation", check$stderr, ignore.case = TRUE), check$stderr)
  process <- processx::process$new(
    programs[[1]],
    c("-D", "-e", "-f", at("settings")),
    stderr = at("log")
  )
  withr::defer(end_r(process), frame)
  log <- function() paste(readLines(at("log"), warn = FALSE), collapse = "\n")
  wait_until(\() grepl("listening", log()), 20, log())
  options <- c("IdentitiesOnly=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null")
  command <- function(key = "user") {
    c("ssh", "-F", "none", "-p", port, "-i", at(key), rbind("-o", options), "127.0.0.1")
  }
  writeLines(paste("far", readLines(at("host.pub"))), at("known"))
  own <- c(HostName = "127.0.0.1", Port = port, IdentityFile = at("user"), IdentitiesOnly = "yes")
  own <- c(own, HostKeyAlias = "far", UserKnownHostsFile = at("known"))
  writeLines(paste(names(own), own), at("config"))
  list(process = process, command = command, config = at("config"))
}

# An account with an empty `home`, which `ssh` reaches under any name until `frame` ends. Its PATH
# has the system's programs and the folder `bin`, with uv and a bare Python. uv and pip install from
# the folder `wheels` alone. `env` has more variables for the account.
local_far_account <- function(env = character(), frame = parent.frame()) {
  testthat::skip_if_not(nzchar(Sys.which("uv")), "uv is not installed")
  folder <- withr::local_tempdir(.local_envir = frame)
  far <- lapply(c(home = "my home", bin = "bin", wheels = "wheels", near = "near"), function(name) {
    dir.create(path <- file.path(folder, name))
    path
  })
  maker <- testthat::test_path("fixtures", "stand_in_wheels.py")
  python <- processx::run(far_python(), c(maker, far$wheels, Sys.which("uv")), timeout = 60)$stdout
  names <- c("uv", "python3", basename(trimws(python)))
  file.symlink(c(Sys.which("uv"), rep(trimws(python), 2)), file.path(far$bin, names))
  env <- c(
    c(HOME = far$home, PATH = paste0(far$bin, ":/usr/bin:/bin"), SSH_CLIENT = "here", env),
    c(UV_OFFLINE = "1", UV_FIND_LINKS = far$wheels),
    c(PIP_NO_INDEX = "1", PIP_FIND_LINKS = far$wheels, PIP_CONFIG_FILE = "/dev/null"),
    Sys.getenv(c("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS")) # See setup.R.
  )
  assignments <- paste(shQuote(paste0(names(env), "=", env))[nzchar(env)], collapse = " ")
  login <- 'cd %s; exec env -i %s bash -c "$SSH_ORIGINAL_COMMAND"'
  far$sshd <- local_sshd(frame, sprintf(login, shQuote(far$home), assignments))
  code <- sprintf('exec %s -F %s "$@"', Sys.which("ssh"), far$sshd$config)
  write_program(file.path(far$near, "ssh"), code)
  withr::local_path(far$near, .local_envir = frame)
  far$files <- function() dir(far$home, all.files = TRUE, no.. = TRUE)
  far$processes <- function() children_of(far$sshd$process$get_pid())
  far
}

write_program <- function(path, code) {
  unlink(path)
  writeLines(c("#!/bin/sh", code), path)
  Sys.chmod(path, "755")
}
