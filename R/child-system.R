# Starts R code in a process that has this session's libraries, dies with it, and is
# out of reach of a terminal's Ctrl-C. Its log and its temporary files go into `folder`.
#
# On SIGUSR1 or SIGUSR2, even `--vanilla` saves the workspace, by calling sys.save.image().
# So the process starts in `folder`, and moves to ours only once that function is masked.
start_r <- function(
  code,
  arguments,
  folder,
  env = character(),
  ...,
  stdout = tempfile("log", folder),
  stderr = "2>&1"
) {
  libraries <- paste(.libPaths(), collapse = .Platform$path.sep)
  on_linux <- Sys.info()[["sysname"]] == "Linux"
  folder <- normalizePath(folder)
  prelude <- c(
    "assign('sys.save.image', function(...) NULL, 'Autoloads')",
    "invisible(setwd(Sys.getenv('KERASFLEET_WD')))"
  )
  env <- c(R_LIBS = libraries, R_TESTS = "", TMPDIR = folder, env)
  inherited <- environment_variables()
  env <- c(KERASFLEET_WD = getwd() %||% folder, env)
  processx::process$new(
    file.path(R.home("bin"), "Rscript"),
    c("--vanilla", "-e", paste(c(prelude, code), collapse = "; "), arguments),
    env = c(inherited[!names(inherited) %in% names(env)], env),
    wd = folder,
    stdout = stdout,
    stderr = stderr,
    poll_connection = FALSE,
    # end_r() ends the process. After a failed start, processx's own clean-up can kill R.
    cleanup = FALSE,
    linux_pdeathsig = if (on_linux) tools::SIGKILL else FALSE,
    supervise = !on_linux,
    ...
  )
}

# Ends a process and all that it has started. Those have `grace` seconds to end by themselves.
#
# kill_tree() first looks for them by a mark in their environment, and then signals them. It
# cannot see one that is just starting a program, misses one that is born in between, and fails if
# one ends in between. So the process itself is killed by its id, and the search is repeated until
# it finds none. kill() would wait without a deadline.
end_r <- function(process, grace = 0) {
  started <- if (grace) {
    tryCatch(ps::ps_children(process$as_ps_handle()), error = function(condition) NULL)
  }
  if (process$is_alive()) {
    tools::pskill(process$get_pid(), 9L) # tools::SIGKILL is NA on Windows.
  }
  process$wait(5000)
  if (length(started)) {
    ps::ps_wait(started, 1000 * grace)
  }
  deadline <- elapsed() + 5
  repeat {
    found <- tryCatch(process$kill_tree(), ps_error = function(condition) condition$pid)
    if (!length(found) || elapsed() > deadline) {
      return(invisible())
    }
  }
}

describe_exit <- function(process) {
  status <- process$get_exit_status()
  if (is.null(status)) {
    "closed its connection"
  } else if (isTRUE(status < 0)) {
    paste("was killed by signal", -status)
  } else {
    paste("exited with status", status)
  }
}

free_shared_memory <- function() {
  if (dir.exists("/dev/shm")) ps::ps_disk_usage("/dev/shm")$available else NA
}

# Whether a file can be written in `folder`. This tries it, since the free space does not show a
# quota or a lack of inodes.
has_room <- function(folder) {
  path <- tempfile("probe", folder)
  on.exit(unlink(path))
  size <- 2^16
  suppressWarnings(try(writeBin(raw(size), path), silent = TRUE))
  isTRUE(file.size(path) == size)
}

check_temporary_folder <- function(folder, call = NULL, parent = NULL) {
  if (!has_room(if (dir.exists(folder)) folder else dirname(folder))) {
    cli::cli_abort(
      c(
        "The temporary folder {.file {tempdir()}} is full or read-only, and child
         processes need it.",
        i = "Free some space there, or start R with {.envvar TMPDIR} set to a folder that has room."
      ),
      class = error_class("temporary_folder"),
      call = call,
      parent = parent
    )
  }
}
