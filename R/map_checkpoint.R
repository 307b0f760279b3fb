# The checkpoint of fleet_map(): a file for each finished item, named by a hash of all that
# decides its result. So a result of other code or data is never taken for this call's.
#
# A file is an .rds of a list: the format's `version`, the item's serialized `outcome` (see
# run_item()), and the `checksum` of those bytes.

open_map_checkpoint <- function(map, folder, settings) {
  dir.create(folder, showWarnings = FALSE, recursive = TRUE)
  if (!dir.exists(folder)) {
    cli::cli_abort(
      "Cannot use {.file {folder}} for checkpoints: it is no folder, and cannot be made.",
      class = error_class("checkpoint"),
      call = map$call
    )
  }
  shared <- content_hash(list(map$fn, map$arguments, settings))
  hashes <- vapply(map$items, function(item) content_hash(list(shared, item)), "")
  map$files <- file.path(
    normalizePath(folder),
    sprintf("item-%d-%s.rds", seq_along(hashes), hashes)
  )
  map$outcomes <- lapply(map$files, read_outcome)
  if (length(dir(folder, "^item-.*[.]rds$"))) {
    text <- sprintf(
      "The checkpoint in %s has the results of %d of this call's %d items.",
      folder,
      sum(lengths(map$outcomes) > 0),
      length(hashes)
    )
    signal_notice(list(what = "message", kind = "resume", text = text))
  }
}

read_outcome <- function(path) {
  if (!file.exists(path)) {
    return(NULL)
  }
  stored <- tryCatch(readRDS(path), error = do_nothing, warning = do_nothing)
  if (
    is.list(stored) &&
      is.raw(stored$outcome) &&
      identical(stored$checksum, checksum(stored$outcome))
  ) {
    return(unserialize(stored$outcome))
  }
  text <- sprintf("%s is damaged, so its item runs again.", path)
  signal_notice(list(what = "warning", kind = "checkpoint", text = text))
  NULL
}

save_outcome <- function(map, item) {
  if (is.null(map$files)) {
    return()
  }
  path <- map$files[[item]]
  partial <- withr::local_tempfile(pattern = "partial", tmpdir = dirname(path))
  bytes <- serialize(map$outcomes[[item]]["value"], NULL)
  problem <- tryCatch(
    {
      saveRDS(
        list(version = 1L, outcome = bytes, checksum = checksum(bytes)),
        partial,
        compress = FALSE
      )
      file.rename(partial, path)
      NULL
    },
    error = conditionMessage,
    warning = conditionMessage
  )
  if (!is.null(problem)) {
    text <- sprintf("Could not write %s: %s. The result is returned all the same.", path, problem)
    signal_notice(list(what = "warning", kind = "checkpoint", text = text))
  }
}

checksum <- function(bytes) cli::hash_raw_md5(bytes)

# A hash that is the same in every session. Of a function it covers the code, without comments
# or layout, and the user's variables that the code refers to.
content_hash <- function(value) {
  seen <- list()
  is_new <- function(x) {
    is_seen <- any(vapply(seen, rlang::is_reference, TRUE, x))
    if (!is_seen) {
      seen[[length(seen) + 1]] <<- x
    }
    !is_seen
  }
  cache <- rlang::new_environment()
  used_by <- function(code, env) {
    names <- sort(free_names(rlang::new_function(NULL, code, env), cache), method = "radix")
    list(
      trimws(deparse(code, width.cutoff = 500)),
      lapply(names, \(name) hash(users_value(name, env)))
    )
  }
  hash <- function(x) {
    content <- if (typeof(x) == "closure") {
      if (is_new(x)) used_by(call("function", formals(x), body(x)), environment(x))
    } else if (is.primitive(x)) {
      deparse(x)
    } else if (is.environment(x)) {
      is_users <- !exists_in_loader(x) && !isNamespace(x)
      if (is_users && is_new(x)) {
        hash(lapply(rlang::set_names(sort(names(x), method = "radix")), \(name) {
          read_binding(name, x)$value
        }))
      }
    } else if (is.language(x)) {
      used_by(x, environment(x) %||% emptyenv())
    } else if (is.list(x) || isS4(x)) {
      list(
        if (is.list(x)) unname(lapply(unclass(x), hash)),
        names(attributes(x)),
        unname(lapply(attributes(x), hash))
      )
    } else if (is.atomic(x)) {
      x
    }
    # The first 14 bytes name the version of R.
    checksum(serialize(content, NULL, version = 2)[-(1:14)])
  }
  hash(value)
}
