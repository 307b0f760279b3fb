# Starts R code in a process that has this session's libraries, dies with it, and is
# out of reach of a terminal's Ctrl-C. Its log and its temporary files go into `folder`.
start_r <- function(code, arguments, folder, env = character(), ...) {
  libraries <- paste(.libPaths(), collapse = .Platform$path.sep)
  on_linux <- Sys.info()[["sysname"]] == "Linux"
  processx::process$new(
    file.path(R.home("bin"), "Rscript"),
    c("--vanilla", "-e", code, arguments),
    env = c("current", R_LIBS = libraries, R_TESTS = "", TMPDIR = folder, env),
    stdout = tempfile("log", folder),
    stderr = "2>&1",
    poll_connection = FALSE,
    linux_pdeathsig = if (on_linux) tools::SIGKILL else FALSE,
    supervise = !on_linux,
    ...
  )
}

end_r <- function(process) {
  process$kill_tree()
  process$wait(5000)
}

ending_of <- function(process) {
  status <- process$get_exit_status()
  if (is.null(status)) {
    "closed its connection"
  } else if (isTRUE(status < 0)) {
    paste("was killed by signal", -status)
  } else {
    paste("exited with status", status)
  }
}

last_words <- function(process, count) {
  lines <- readLines(process$get_output_file(), warn = FALSE)
  utils::tail(trimws(lines[nzchar(trimws(lines))]), count)
}

free_shared_memory <- function() {
  if (dir.exists("/dev/shm")) ps::ps_disk_usage("/dev/shm")$available else NA
}
