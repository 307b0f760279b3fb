# The checkpoint of fleet_map(): a file for each finished item.
#
# A file is named `item-<number>-<key>-<checksum>.result`. The key is a checksum of the item's
# description (see map-digest.R), and the other is the MD5 of the whole file. The file has a
# serialized record, and then the item's outcome (see map-outcome.R). The record is a list of the
# format's `version`, the description as `parts`, the fields of files_used(), the versions of the
# `packages`, and whether the item ran `on_daemon`. Version 2 lacks the last two, and has only the
# `inputs` and `written` files that a string has named.

map_format <- 3L

# A store is the checkpoint `folder` of one call. `own_folders` are the call's others, and with
# `on_daemons` the items run on other machines. The store has each item's description as `parts`,
# and the records that are `unchecked` until a daemon has looked at its own files.
open_store <- function(work, folder, own_folders, on_daemons) {
  store <- rlang::new_environment(list(work = work, on_daemons = on_daemons))
  store$folder <- private_folder(folder, work$call)
  store$own_folders <- normalizePath(c(store$folder, own_folders), mustWork = FALSE)
  describe_items(store)
  store
}

# For each of `count` items, its stored outcome if that still holds, or else NULL.
stored_outcomes <- function(store, count) {
  if (is.null(store)) {
    return(vector("list", count))
  }
  stored <- dir(store$folder, "^item-[0-9]+-[-0-9a-f]+[.](result|rds)$", full.names = TRUE)
  stored <- stored[order(file.mtime(stored), decreasing = TRUE)]
  check_private(c(stored, Filter(file.exists, made_files_path(store))), store$work$call)
  numbers <- as.integer(sub("^item-([0-9]+)-.*", "\\1", basename(stored)))
  stored <- split(stored, factor(numbers, seq_len(count)))
  records <- lapply(stored, function(paths) lapply(paths[endsWith(paths, ".result")], read_record))
  outputs <- as.character(unlist(lapply(unlist(records, recursive = FALSE), `[[`, "outputs")))
  records <- lapply(records, lapply, without_guesses, with_folders(outputs))
  inputs <- unlist(lapply(unlist(records, recursive = FALSE), function(record) {
    names(record$inputs)
  }))
  found <- lapply(seq_len(count), function(item) {
    if (length(records[[item]])) {
      use_stored(store, item, records[[item]], inputs)
    } else if (length(stored[[item]])) {
      use_format_1(store, item)
    }
  })
  outcomes <- lapply(found, `[[`, "outcome")
  if (length(numbers)) {
    report_stored(store, outcomes, lapply(found, `[[`, "changed"))
  }
  outcomes
}

# What an item writes, or writes into, is no input of another that only has its name in the code.
without_guesses <- function(record, outputs) {
  if (length(record$guessed)) {
    record$inputs <- record$inputs[!names(record$inputs) %in% intersect(record$guessed, outputs)]
  }
  record
}

with_folders <- function(paths) {
  folders <- unique(dirname(paths))
  while (length(above <- setdiff(dirname(folders), folders))) {
    folders <- c(folders, above)
  }
  c(paths, paste0(folders, "/", recycle0 = TRUE))
}

describe_items <- function(store) {
  work <- store$work
  shared <- captured_variables(work$capture)
  store$strings <- named_strings(shared)
  symbols <- code_facts(shared, "symbols")
  labels <- rlang::new_environment()
  common <- describe_map(work, labels)
  store$parts <- lapply(seq_along(work$items), function(item) {
    own <- item_variables(work, item)
    named <- describe_named(own, symbols = c(symbols, code_facts(own, "symbols")))
    parts <- c(common, describe_variables(own, rlang::env_clone(labels)), named)
    names(parts) <- make.unique(names(parts), " ")
    parts[order(names(parts), method = "radix")]
  })
}

result_prefix <- function(store, item) {
  sprintf("item-%d-%s-", item, digest_of(store$parts[[item]]))
}

# Returns the `outcome` of the newest of an item's `records` that still holds. If none does, returns
# what has `changed` since the newest.
use_stored <- function(store, item, records, inputs) {
  changed <- NULL
  for (record in records) {
    found <- changes_since(store, item, record, inputs)
    if (found$needs_daemon) {
      store$unchecked[[as.character(item)]] <- record
      return(NULL)
    }
    changed <- changed %||% if (length(found$changed)) found$changed
    if (!length(found$changed) && !is.null(outcome <- read_stored(store, record))) {
      return(list(outcome = outcome))
    }
  }
  list(changed = changed)
}

# What has `changed` since a record was stored. A record `needs_daemon` if only a daemon can tell,
# since its files are those of the daemon's machine. A damaged record shows no change.
changes_since <- function(store, item, record, inputs) {
  if (!isTRUE(record$version <= map_format)) {
    changed <- if (!is.null(record$version)) "the format, which is that of a later release"
    return(list(changed = changed, needs_daemon = FALSE))
  }
  if (length(parts <- names(changes(as.list(record$parts), as.list(store$parts[[item]]))))) {
    return(list(changed = parts, needs_daemon = FALSE))
  }
  here <- changed_files(record$inputs)
  is_far <- store$on_daemons && isTRUE(record$on_daemon) && length(here) > 0
  files <- c(
    character(),
    if (!is_far) here,
    intersect(record$written, inputs),
    if (record$version == 2) files_since_format_2(store, item, record)
  )
  changed <- sprintf("the %s %s", ifelse(endsWith(files, "/"), "folder", "file"), files)
  list(changed = changed, needs_daemon = is_far && !length(files))
}

# The stamps of the files that a daemon is to look at, before it runs the item.
unchecked_inputs <- function(store, item) store$unchecked[[as.character(item)]]$inputs

# The stored outcome of an item whose files a daemon has found unchanged, or NULL if it is damaged.
checked_outcome <- function(store, item) {
  record <- store$unchecked[[as.character(item)]]
  store$unchecked[[as.character(item)]] <- NULL
  read_stored(store, record)
}

# A record's outcome, or NULL if its file is damaged.
read_stored <- function(store, record) {
  checksum <- sub(".*-(.*)[.]result$", "\\1", record$path)
  if (identical(unname(tools::md5sum(record$path)), checksum)) {
    outcome <- read_outcome(record$path, has_record = TRUE)
    if (is.null(outcome$error)) {
      store$versions <- c(store$versions, if (!isTRUE(record$on_daemon)) record$packages)
      return(outcome[c("value", "models")])
    }
  }
  warn_of_damage(record$path)
  NULL
}

item_strings <- function(store, item) {
  union(store$strings, named_strings(item_variables(store$work, item)))
}

# The files that an item's strings name, or that are in a folder that they name.
named_files <- function(store, item) {
  strings <- existing_paths(item_strings(store, item))
  files <- c(strings[!dir.exists(strings)], entries_of(strings[dir.exists(strings)]))
  files[!is_within(normalizePath(files), store$own_folders)]
}

# The named files that have appeared since. Format 2 has a list of those that its items made, and a
# folder with such a file is one for results.
files_since_format_2 <- function(store, item, record) {
  listed <- made_files_path(store)
  outputs <- c(record$written, if (file.exists(listed)) readLines(listed, warn = FALSE))
  files <- setdiff(named_files(store, item), c(names(record$inputs), outputs))
  files[files %in% item_strings(store, item) | !dirname(files) %in% dirname(as.character(outputs))]
}

made_files_path <- function(store) file.path(store$folder, ".kerasfleet-made")

read_record <- function(path) {
  record <- tryCatch(read_value(path), error = do_nothing, warning = do_nothing)
  c(list(path = path), if (is.list(record)) record)
}

warn_of_damage <- function(path) {
  text <- sprintf("%s is damaged, so its item runs again.", path)
  signal_notice(list(what = "warning", kind = "checkpoint", text = text))
}

report_stored <- function(store, outcomes, reasons) {
  text <- sprintf(
    "The checkpoint in %s has the results of %d of this call's %d items.",
    store$folder,
    sum(lengths(outcomes) > 0),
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
  if (length(store$unchecked)) {
    text <- sprintf(
      "%s The daemons will check the files of %d more.",
      text,
      length(store$unchecked)
    )
  }
  if (length(changed <- changed_versions(store$versions))) {
    text <- sprintf(
      "%s Since they were stored, these packages have changed version: %s. %s",
      text,
      toString(changed),
      "To run the items again, use another folder."
    )
  }
  signal_notice(list(what = "message", kind = "resume", text = text))
}

# Keeps the outcome in the file at `path`, in place of any result of the same description.
store_outcome <- function(store, item, path, outcome) {
  record <- c(
    list(version = map_format, parts = store$parts[[item]]),
    outcome$files,
    list(packages = outcome$packages, on_daemon = store$on_daemons)
  )
  prefix <- result_prefix(store, item)
  write <- function() {
    dir.create(store$folder, showWarnings = FALSE, recursive = TRUE, mode = "0700")
    partial <- withr::local_tempfile(pattern = "partial", tmpdir = store$folder)
    write_value(record, partial)
    Sys.chmod(partial, "600")
    size <- file.size(partial) + file.size(path)
    if (!file.append(partial, path) || file.size(partial) != size) {
      stop("the disk is full")
    }
    earlier <- dir(store$folder, paste0("^", prefix, "[0-9a-f]+[.]result$"))
    name <- paste0(prefix, tools::md5sum(partial), ".result")
    file.rename(partial, file.path(store$folder, name))
    unlink(file.path(store$folder, setdiff(earlier, name)))
    NULL
  }
  problem <- tryCatch(write(), error = conditionMessage, warning = conditionMessage)
  if (!is.null(problem)) {
    text <- sprintf(
      "Could not store item %d in %s: %s. Its result is returned all the same.",
      item,
      store$folder,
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
