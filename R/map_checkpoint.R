# The checkpoint of fleet_map(): a file for each finished item.
#
# A file is named `item-<number>-<key>-<checksum>.result`. The key is a checksum of the item's
# description (see map_digest.R), and the other is the MD5 of the whole file. The file has a
# serialized record, and then the item's outcome (see map_outcome.R). The record is a list of the
# format's `version`, the description as `parts`, the fields of files_used(), the versions of the
# `packages`, and whether the item ran `on_daemon`. Version 2 lacks the last two, and has only the
# `inputs` and `written` files that a string has named.

map_format <- 3L

# Fills in the outcomes of the items whose stored results still hold.
open_map_checkpoint <- function(map) {
  if (is.null(map$checkpoint)) {
    return()
  }
  map$checkpoint <- private_folder(map$checkpoint, map$call)
  stored <- dir(map$checkpoint, "^item-[0-9]+-[-0-9a-f]+[.](result|rds)$", full.names = TRUE)
  stored <- stored[order(file.mtime(stored), decreasing = TRUE)]
  check_private(c(stored, Filter(file.exists, made_files_path(map))), map$call)
  describe_items(map)
  numbers <- as.integer(sub("^item-([0-9]+)-.*", "\\1", basename(stored)))
  stored <- split(stored, factor(numbers, seq_along(map$items)))
  records <- lapply(stored, function(paths) lapply(paths[endsWith(paths, ".result")], read_record))
  outputs <- as.character(unlist(lapply(unlist(records, recursive = FALSE), `[[`, "outputs")))
  records <- lapply(records, lapply, without_guesses, with_folders(outputs))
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
    files <- if (!length(parts)) {
      c(
        if (!is_for_daemon(map, record)) changed_files(record$inputs),
        intersect(record$written, inputs),
        if (record$version == 2) files_since_format_2(map, item, record)
      )
    }
    c(
      parts,
      sprintf("the %s %s", ifelse(endsWith(c(files, character()), "/"), "folder", "file"), files)
    )
  })
  for (record in records[!lengths(differences)]) {
    if (is_for_daemon(map, record)) {
      map$unchecked[[as.character(item)]] <- record
      return(NULL)
    }
    if (take_stored(map, item, record)) {
      return(NULL)
    }
  }
  Find(length, differences)
}

# Whether only a daemon can tell if the record's files have changed, since they are its machine's.
is_for_daemon <- function(map, record) {
  !is.null(map$compute) && isTRUE(record$on_daemon) && length(changed_files(record$inputs)) > 0
}

# Call once a daemon has found that the files of an item's stored result are unchanged.
take_checked <- function(map, item) {
  record <- map$unchecked[[as.character(item)]]
  map$unchecked[[as.character(item)]] <- NULL
  map$queue <- c(setdiff(map$queue, item), if (!take_stored(map, item, record)) item)
}

# Returns whether the record's file was whole.
take_stored <- function(map, item, record) {
  checksum <- sub(".*-(.*)[.]result$", "\\1", record$path)
  if (identical(unname(tools::md5sum(record$path)), checksum)) {
    outcome <- read_outcome(record$path, has_record = TRUE)
    if (is.null(outcome$error)) {
      map$outcomes[[item]] <- outcome[c("value", "models")]
      map$versions <- c(map$versions, if (!isTRUE(record$on_daemon)) record$packages)
      return(TRUE)
    }
  }
  warn_of_damage(record$path)
  FALSE
}

item_strings <- function(map, item) union(map$strings, named_strings(item_variables(map, item)))

# The files that an item's strings name, or that are in a folder that they name.
named_files <- function(map, item) {
  strings <- existing_paths(item_strings(map, item))
  files <- c(strings[!dir.exists(strings)], entries_of(strings[dir.exists(strings)]))
  own <- normalizePath(c(map$checkpoint, map$logs, map$folder), mustWork = FALSE)
  files[!is_within(normalizePath(files), own)]
}

# The named files that have appeared since. Format 2 has a list of those that its items made, and a
# folder with such a file is one for results.
files_since_format_2 <- function(map, item, record) {
  listed <- made_files_path(map)
  outputs <- c(record$written, if (file.exists(listed)) readLines(listed, warn = FALSE))
  files <- setdiff(named_files(map, item), c(names(record$inputs), outputs))
  files[files %in% item_strings(map, item) | !dirname(files) %in% dirname(as.character(outputs))]
}

made_files_path <- function(map) file.path(map$checkpoint, ".kerasfleet-made")

python_packages <- c("jax", "keras", "keras_hub", "numpy", "tensorflow", "tf_keras")

# The versions of the packages that this process has loaded. Those of Python have it in their names.
loaded_versions <- function() {
  of_r <- vapply(rlang::set_names(loadedNamespaces()), \(name) getNamespaceVersion(name)[[1]], "")
  modules <- if (has_python()) reticulate::import("sys", convert = FALSE)$modules
  is_loaded <- \(name) has_python() && !is.null(reticulate::py_to_r(modules$get(name)))
  c(of_r, python_versions(Filter(is_loaded, python_packages)))
}

python_versions <- function(modules) {
  if (length(modules)) {
    versions <- import_core("kerasfleet.system.importing")$installed_versions(as.list(modules))
    rlang::set_names(as.character(versions), sprintf("%s (Python)", modules))
  }
}

# For each of the named `versions` that is no longer the installed one, a text that says so.
changed_versions <- function(versions) {
  versions <- versions[!duplicated(paste(names(versions), versions))]
  is_python <- endsWith(c(names(versions), character()), " (Python)")
  of_r <- function(name) suppressWarnings(utils::packageDescription(name, fields = "Version"))
  now <- c(
    unlist(lapply(rlang::set_names(c(names(versions)[!is_python], character())), of_r)),
    python_versions(unique(sub(" .*", "", names(versions)[is_python])))
  )[names(versions)]
  is_other <- !is.na(now) & now != versions
  sprintf("%s from %s to %s", names(versions), versions, now)[is_other]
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
  if (length(map$unchecked)) {
    text <- sprintf("%s The daemons will check the files of %d more.", text, length(map$unchecked))
  }
  if (length(changed <- changed_versions(map$versions))) {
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
store_outcome <- function(map, item, path, outcome) {
  if (is.null(map$checkpoint)) {
    return()
  }
  record <- c(
    list(version = map_format, parts = map$parts[[item]]),
    outcome$files,
    list(packages = outcome$packages, on_daemon = !is.null(map$compute))
  )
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
