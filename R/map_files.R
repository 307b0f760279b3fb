# The files that an item of fleet_map() names, and whether they have changed since it ran.
#
# Nothing tells whether the code reads a file or writes it, except what happens to it. A file that
# appears while a map runs is one that it has `made`. One that changes while an item runs has been
# `written` by it, unless another item ran while it stayed the same. All others are inputs.

most_files_in_folder <- 10000

# A stamp for each file that the `strings` name, or that is in a folder that they name. It tells the
# content of a named file of up to 64 MB, so that one which is written again unchanged is the same.
file_stamps <- function(map, strings) {
  strings <- strings[!grepl("^[./\\\\~]*$|\n", strings, useBytes = TRUE)]
  strings <- strings[suppressWarnings(file.exists(strings))]
  is_folder <- dir.exists(strings)
  own <- normalizePath(c(map$checkpoint, map$logs, map$folder), mustWork = FALSE)
  paths <- unique(c(strings[!is_folder], unlist(lapply(strings[is_folder], files_in, own))))
  info <- file.info(as.character(paths), extra_cols = FALSE)
  stamps <- sprintf("%.0f %.6f", info$size, as.numeric(info$mtime))
  stamps[info$size %in% 0] <- "empty"
  for (place in which(paths %in% strings & info$size > 0 & info$size <= 2^26)) {
    key <- paste(stamps[[place]], paths[[place]])
    stamps[[place]] <- map$checksums[[key]] <- map$checksums[[key]] %||%
      unname(suppressWarnings(tools::md5sum(paths[[place]])))
  }
  rlang::set_names(stamps, as.character(paths))
}

# The first files in a folder, level by level, leaving out the `own` folders of the map.
files_in <- function(folders, own) {
  files <- character()
  for (level in 1:10) {
    folders <- folders[!normalizePath(folders, mustWork = FALSE) %in% own]
    entries <- sort(list.files(folders, full.names = TRUE), method = "radix")
    entries <- utils::head(entries, most_files_in_folder - length(files))
    folders <- entries[dir.exists(entries)]
    files <- c(files, setdiff(entries, folders))
  }
  files
}

item_strings <- function(map, item) union(map$strings, named_strings(item_variables(map, item)))

note_files_at_start <- function(map, item) {
  key <- as.character(item)
  if (!is.null(map$checkpoint) && is.null(map$stamps_at_start[[key]])) {
    map$stamps_at_start[[key]] <- file_stamps(map, item_strings(map, item))
  }
}

# Returns the stamps of an item's `inputs`, and the names of the files that it has `written`.
files_at_end <- function(map, item) {
  before <- map$stamps_at_start[[as.character(item)]]
  map$stamps_at_start[[as.character(item)]] <- NULL
  after <- file_stamps(map, item_strings(map, item))
  add_made_files(map, setdiff(names(after), names(before)))
  is_same <- (before == after[names(before)]) %in% TRUE
  list(inputs = before[is_same], written = names(before)[!is_same])
}

# For the items that have been broken off, or have failed.
note_made_files <- function(map) {
  lapply(as.integer(names(map$stamps_at_start)), files_at_end, map = map)
}

made_files_path <- function(map) file.path(map$checkpoint, ".kerasfleet-made")

add_made_files <- function(map, paths) {
  if (length(paths <- setdiff(paths, map$made))) {
    map$made <- c(map$made, paths)
    try(
      silent = TRUE,
      suppressWarnings({
        cat(paths, file = made_files_path(map), sep = "\n", append = TRUE)
        Sys.chmod(made_files_path(map), "600")
      })
    )
  }
}

# The files that have changed since the item with the `record` ran. `inputs` are those of any item.
changed_files <- function(map, record, strings, inputs) {
  now <- file_stamps(map, strings)
  paths <- union(names(now), names(record$inputs))
  paths <- paths[!(now[paths] == record$inputs[paths]) %in% TRUE]
  outputs <- c(map$made, setdiff(record$written, inputs))
  # A folder that the map writes into is for results. Of its other files, only named ones count.
  is_unnamed <- !paths %in% strings & !basename(paths) %in% strings
  paths[!paths %in% outputs & !(is_unnamed & dirname(paths) %in% dirname(as.character(outputs)))]
}
