# The checkpoint of fleet_map(): a file for each finished item, named by the fingerprint of all
# that decides its result. So a result of other code or data is never taken for this call's.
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
  shared <- list(map$fn, map$arguments, settings)
  map$files <- item_files(folder, shared, map$items, text_checksum, ".v2.rds")
  stored <- map$files
  if (length(dir(folder, "^item-[0-9]+-[0-9a-f]+[.]rds$"))) {
    missing <- !file.exists(stored)
    stored[missing] <- item_files(folder, shared, map$items, format_1_hash, ".rds")[missing]
  }
  map$outcomes <- lapply(stored, read_outcome)
  if (length(dir(folder, "^item-.*[.]rds$"))) {
    text <- sprintf(
      "The checkpoint in %s has the results of %d of this call's %d items.",
      folder,
      sum(lengths(map$outcomes) > 0),
      length(stored)
    )
    signal_notice(list(what = "message", kind = "resume", text = text))
  }
}

item_files <- function(folder, shared, items, hash, ending) {
  shared <- hash(shared)
  hashes <- vapply(items, function(item) hash(list(shared, item)), "")
  file.path(normalizePath(folder), sprintf("item-%d-%s%s", seq_along(hashes), hashes, ending))
}

text_checksum <- function(value) value_checksum(enc2utf8(as.character(fingerprint(value))))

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
        list(version = 2L, outcome = bytes, checksum = checksum(bytes)),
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
