# The errors of loaders.

check_loader_started <- function(loader, timeout) {
  if (!loader$started && loader$starting_for > timeout) {
    abort_loader("A loader did not start within `startup_timeout`.", tempdir())
  }
}

abort_loader <- function(message, folder, call = NULL, parent = NULL) {
  error <- rlang::error_cnd(error_class("loader"), message = message, call = call, parent = parent)
  check_temporary_folder(folder, call, parent = error)
  stop(error)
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
