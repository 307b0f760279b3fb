# Facts about the R process itself.

is_windows <- function() .Platform$OS.type == "windows"

# A named character vector. In a UTF-8 locale, Sys.getenv() fails if any value is not UTF-8.
environment_variables <- function() {
  locale <- Sys.getlocale("LC_CTYPE")
  on.exit(Sys.setlocale("LC_CTYPE", locale))
  Sys.setlocale("LC_CTYPE", "C")
  unclass(Sys.getenv())
}

# reticulate cannot convert a string that is not valid text, so such a value is sent as bytes.
environment_for_core <- function() {
  env <- environment_variables()
  env <- env[validUTF8(names(env))]
  as_bytes <- !validUTF8(env) | (!l10n_info()[["UTF-8"]] & .Platform$OS.type == "unix")
  replace(as.list(env), as_bytes, lapply(env[as_bytes], charToRaw))
}

# A path that no locale translates: text of a known encoding becomes its bytes in UTF-8.
native_path <- function(path) {
  if (.Platform$OS.type == "unix") {
    path <- rawToChar(charToRaw(if (Encoding(path) == "latin1") enc2utf8(path) else path))
  }
  path.expand(path)
}

# reticulate would translate a string from the locale's encoding.
path_for_core <- function(path) {
  if (is.null(path) || .Platform$OS.type != "unix") path else charToRaw(path)
}

check_not_forked <- function(call = caller_env()) {
  if (reticulate::py_available() && core()$is_fork_without_jax_threads()) {
    cli::cli_abort(
      c(
        "This R process is a fork of a session in which JAX has started, and JAX hangs in a fork.",
        i = "Use {.fn fleet_map} in place of {.fn mclapply} or a forking {.pkg future} plan."
      ),
      class = error_class("fork"),
      call = call
    )
  }
}
