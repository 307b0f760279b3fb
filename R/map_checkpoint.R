# The checkpoint of fleet_map(): a file for each finished item.
#
# A file is named `item-<number>-<key>-<checksum>.result`. The key is a checksum of the item's
# description (see map_digest.R), and the other is the MD5 of the whole file. The file has a
# serialized record, and then the item's outcome (see map_outcome.R). The record is a list of the
# format's `version`, the description as `parts`, and the `inputs` and `written` of files_at_end().

map_format <- 2L

# Fills in the outcomes of the items whose stored results still hold.
open_map_checkpoint <- function(map) {
  if (is.null(map$checkpoint)) {
    return()
  }
  map$checkpoint <- private_folder(map$checkpoint, map$call)
  stored <- dir(map$checkpoint, "^item-[0-9]+-[-0-9a-f]+[.](result|rds)$", full.names = TRUE)
  stored <- stored[order(file.mtime(stored), decreasing = TRUE)]
  check_private(c(stored, Filter(file.exists, made_files_path(map))), map$call)
  map$made <- if (file.exists(made_files_path(map))) readLines(made_files_path(map), warn = FALSE)
  map$checksums <- rlang::new_environment()
  describe_items(map)
  numbers <- as.integer(sub("^item-([0-9]+)-.*", "\\1", basename(stored)))
  stored <- split(stored, factor(numbers, seq_along(map$items)))
  records <- lapply(stored, function(paths) lapply(paths[endsWith(paths, ".result")], read_record))
  inputs <- unlist(lapply(unlist(records, recursive = FALSE), function(record) {
    names(record$inputs)
  }))
  reasons <- lapply(seq_along(map$items), function(item) {
    if (length(records[[item]])) {
      use_stored(map, item, records[[item]], inputs)
    } else if (length(stored[[item]])) {
      use_format_1(map, item)
    }
  })
  if (length(numbers)) {
    report_stored(map, reasons)
  }
}

describe_items <- function(map) {
  shared <- captured_variables(map$capture)
  map$strings <- named_strings(shared)
  symbols <- code_facts(shared, "symbols")
  labels <- rlang::new_environment()
  common <- describe_map(map, labels)
  map$parts <- lapply(seq_along(map$items), function(item) {
    own <- item_variables(map, item)
    named <- describe_named(own, symbols = c(symbols, code_facts(own, "symbols")))
    parts <- c(common, describe_variables(own, rlang::env_clone(labels)), named)
    names(parts) <- make.unique(names(parts), " ")
    parts[order(names(parts), method = "radix")]
  })
}

result_prefix <- function(map, item) {
  sprintf("item-%d-%s-", item, digest_of(map$parts[[item]]))
}

# Takes an item's outcome from the newest of its `records` that still holds. If none does, returns
# what has changed since the newest.
use_stored <- function(map, item, records, inputs) {
  ours <- map$parts[[item]]
  differences <- lapply(records, function(record) {
    if (!isTRUE(record$version <= map_format)) {
      return(if (!is.null(record$version)) "the format, which is that of a later release")
    }
    parts <- names(changes(as.list(record$parts), as.list(ours)))
    files <- if (!length(parts)) changed_files(map, record, item_strings(map, item), inputs)
    c(parts, sprintf("the file %s", files))
  })
  for (record in records[!lengths(differences)]) {
    checksum <- sub(".*-(.*)[.]result$", "\\1", record$path)
    if (identical(unname(tools::md5sum(record$path)), checksum)) {
      outcome <- read_outcome(record$path, has_record = TRUE)
      if (is.null(outcome$error)) {
        map$outcomes[[item]] <- outcome[c("value", "models")]
        return(NULL)
      }
    }
    warn_of_damage(record$path)
  }
  Find(length, differences)
}

read_record <- function(path) {
  record <- tryCatch(read_value(path), error = do_nothing, warning = do_nothing)
  c(list(path = path), if (is.list(record)) record)
}

warn_of_damage <- function(path) {
  text <- sprintf("%s is damaged, so its item runs again.", path)
  signal_notice(list(what = "warning", kind = "checkpoint", text = text))
}

report_stored <- function(map, reasons) {
  text <- sprintf(
    "The checkpoint in %s has the results of %d of this call's %d items.",
    map$checkpoint,
    sum(lengths(map$outcomes) > 0),
    length(reasons)
  )
  if (length(changed <- unique(unlist(reasons)))) {
    text <- sprintf(
      "%s Those of %d more are passed over, since this has changed: %s.",
      text,
      sum(lengths(reasons) > 0),
      toString(c(utils::head(changed, 8), if (length(changed) > 8) "and more"))
    )
  }
  signal_notice(list(what = "message", kind = "resume", text = text))
}

# Keeps the outcome in the file at `path`, in place of any result of the same description.
store_outcome <- function(map, item, path) {
  if (is.null(map$checkpoint)) {
    return()
  }
  record <- c(list(version = map_format, parts = map$parts[[item]]), files_at_end(map, item))
  prefix <- result_prefix(map, item)
  store <- function() {
    dir.create(map$checkpoint, showWarnings = FALSE, recursive = TRUE, mode = "0700")
    partial <- withr::local_tempfile(pattern = "partial", tmpdir = map$checkpoint)
    write_value(record, partial)
    Sys.chmod(partial, "600")
    size <- file.size(partial) + file.size(path)
    if (!file.append(partial, path) || file.size(partial) != size) {
      stop("the disk is full")
    }
    earlier <- dir(map$checkpoint, paste0("^", prefix, "[0-9a-f]+[.]result$"))
    name <- paste0(prefix, tools::md5sum(partial), ".result")
    file.rename(partial, file.path(map$checkpoint, name))
    unlink(file.path(map$checkpoint, setdiff(earlier, name)))
    NULL
  }
  problem <- tryCatch(store(), error = conditionMessage, warning = conditionMessage)
  if (!is.null(problem)) {
    text <- sprintf(
      "Could not store item %d in %s: %s. Its result is returned all the same.",
      item,
      map$checkpoint,
      problem
    )
    signal_notice(list(what = "warning", kind = "checkpoint", text = text))
  }
}

# Makes the folder if need be, and returns its full path.
private_folder <- function(folder, call) {
  dir.create(dirname(folder), showWarnings = FALSE, recursive = TRUE)
  dir.create(folder, showWarnings = FALSE, mode = "0700")
  if (!dir.exists(folder)) {
    cli::cli_abort(
      "Cannot use {.file {folder}} for checkpoints: it is no folder, and cannot be made.",
      class = error_class("checkpoint"),
      call = call
    )
  }
  check_private(folder, call)
  normalizePath(folder)
}

# Many systems give each user a group of the same name, which has no other member. Windows does not
# tell who can write.
check_private <- function(paths, call) {
  if (is_windows()) {
    return()
  }
  info <- file.info(paths)
  allows <- function(bits) bitwAnd(as.integer(info$mode), strtoi(bits, 8)) > 0
  has_own_group <- (info$grname == info$uname) %in% TRUE
  is_ours <- info$uid %in% c(file.info(tempdir())$uid, 0)
  open <- paths[which(!is_ours | allows("002") | (allows("020") & !has_own_group))]
  if (length(open)) {
    cli::cli_abort(
      c(
        "Another user can write to {.file {open[[1]]}}, and to read a stored result can run code.",
        i = "Choose a folder of your own. If this one is, and you trust what is in it, run
             {.code chmod -R go-w} on it."
      ),
      class = error_class("checkpoint"),
      call = call
    )
  }
}
