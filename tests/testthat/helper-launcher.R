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
# the words of the `command` that logs in there with a `key`. Each login prints a banner.
local_sshd <- function(frame = parent.frame()) {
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
    ForceCommand = "printf 'Welcome, with no end of line'; eval \"exec $SSH_ORIGINAL_COMMAND\""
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
  list(process = process, command = command)
}
