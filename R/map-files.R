# The files that an item of fleet_map() has used, and whether they have changed since.
#
# A runner notes each path that R's own functions or Python's are given, with its use: to "read",
# "write" or "list" it, or only to "touch" it, as a reader in C does with path.expand(). Code in C
# that gets no help from R, and a loader, open files unseen. So a file or a folder that a string in
# the code names is noted too, as a "guess".
#
# A file's stamp tells its content. A folder's tells its entries, and its path ends in a slash.

most_files_in_folder <- 10000
most_bytes_in_checksum <- 2^26
most_bytes_in_checksums <- 2^30 # for one item; the other files go by their size and time

# For each function of base R, the arguments that the runner passes to note_files().
file_functions <- function() {
  opening <- quote(list(description, if (grepl("^[wa]", open[1])) "write" else "read"))
  of_dots <- quote(list(c(...), "touch"))
  of_path <- quote(list(path, "touch"))
  listing <- quote(list(path, "list", recursive))
  c(
    list(file = opening, gzfile = opening, bzfile = opening, xzfile = opening),
    list(unz = quote(list(description, "read")), file.copy = quote(list(from, "read"))),
    list(file.exists = of_dots, file.info = of_dots, dir.exists = quote(list(paths, "touch"))),
    list(path.expand = of_path, normalizePath = of_path, file.access = quote(list(names, "touch"))),
    list(list.files = listing, dir = listing, list.dirs = listing),
    list(Sys.glob = quote(list(Sys.glob(dirname(paths)), "list")))
  )
}

# Has this process note the files that it uses, but for those in the map's `own` folders.
watch_files <- function(own) {
  the$watch <- rlang::new_environment(list(folder = getwd()))
  of_r <- c(R.home(), .libPaths(), dirname(tempdir()), tools::R_user_dir("reticulate", "cache"))
  the$watch$installed <- short_paths(c("/dev", "/proc", "/sys", of_r, own))
  # The tracer's arguments are evaluated while tracing is off, so the user's own come first.
  for (name in names(arguments <- file_functions())) {
    own <- intersect(all.vars(arguments[[name]]), c(names(formals(name)), "..."))
    noting <- rlang::expr({
      (!!tracingState)(TRUE)
      list(!!!rlang::syms(own))
      (!!tracingState)(FALSE)
      (!!note_files)(!!!as.list(arguments[[name]])[-1])
    })
    suppressMessages(trace(name, noting, print = FALSE, where = baseenv()))
  }
  start <- \() the$watch$take <- import_core("kerasfleet.bridge.opened_files")$take
  if (has_python()) start() else setHook("reticulate.onPyInit", start)
}

# Begins an item's notes. `strings` are those of its code and variables.
start_noting_files <- function(strings = character()) {
  watch <- the$watch
  watch$files <- rlang::new_environment()
  watch$own <- character()
  watch$budget <- most_bytes_in_checksums
  if (!is.null(watch$take)) {
    watch$take()
  }
  without_tracing({
    named <- existing_paths(strings)
    note_files(named[!dir.exists(named)], "guess")
    folders <- short_paths(named[dir.exists(named)])
    watch$guesses <- lapply(rlang::set_names(folders), function(folder) {
      paths <- c(paste0(folder, "/"), entries_of(folder))
      rlang::set_names(file_stamps(paths, FALSE), paths)
    })
  })
}

# The `strings` that name a file or a folder, other than by dots and slashes alone.
existing_paths <- function(strings) {
  strings <- strings[!grepl("^[./\\\\~]*$|\n", strings, useBytes = TRUE)]
  strings[suppressWarnings(file.exists(strings))]
}

without_tracing <- function(code) {
  before <- tracingState(FALSE)
  on.exit(tracingState(before))
  code
}

# Says that a folder is one that kerasfleet keeps, and no input. Outside a runner it does nothing.
note_own_folder <- function(folder) {
  if (!is.null(the$watch$files) && !is.null(folder)) {
    the$watch$own <- c(the$watch$own, without_tracing(short_paths(folder)))
  }
}

# Only the first use of a path has its stamp noted.
note_files <- function(paths, use, recursive = FALSE) {
  watch <- the$watch
  if (is.null(watch$files) || !is.character(paths)) {
    return()
  }
  paths <- short_paths(paths[!is.na(paths) & nchar(paths, "bytes") %in% 1:1000 & validEnc(paths)])
  paths <- unique(paths[!is_installed_file(paths)])
  if (use == "list" && length(paths)) {
    paths <- paste0(c(paths, if (isTRUE(recursive)) list.dirs(paths)), "/")
  }
  for (path in paths) {
    before <- watch$files[[path]]
    if (is.null(before)) {
      size <- file.size(path)
      has_checksum <- use != "write" && isTRUE(size <= min(watch$budget, most_bytes_in_checksum))
      watch$budget <- watch$budget - if (has_checksum) size else 0
      before <- list(stamp = file_stamps(path, has_checksum))
    }
    watch$files[[path]] <- list(stamp = before$stamp, uses = union(before$uses, use))
  }
}

# Paths within the folder in which the item began are relative to it, so a project can be moved.
short_paths <- function(paths) {
  paths <- path.expand(paths)
  is_relative <- !grepl("^([/\\\\]|[A-Za-z]:)", paths)
  paths[is_relative] <- file.path(getwd() %||% "", paths[is_relative])
  paths <- sub("(.)/+$", "\\1", gsub("/([.]?/)+", "/", paste0(paths, "/", recycle0 = TRUE)))
  start <- paste0(the$watch$folder, "/")
  paths[paths == the$watch$folder] <- "."
  is_inside <- startsWith(paths, start)
  replace(paths, is_inside, substring(paths[is_inside], nchar(start) + 1))
}

# Whether each path belongs to the system, to R, to Python or to this process.
is_installed_file <- function(paths) {
  is_within(paths, the$watch$installed)
}

is_within <- function(paths, folders) {
  matches <- lapply(folders, \(folder) {
    startsWith(paste0(paths, "/", recycle0 = TRUE), paste0(folder, "/"))
  })
  Reduce(`|`, matches, logical(length(paths)))
}

# The first files in a folder, level by level.
entries_of <- function(folders) {
  files <- character()
  for (level in 1:10) {
    entries <- sort(list.files(folders, full.names = TRUE), method = "radix")
    entries <- utils::head(entries, most_files_in_folder - length(files))
    folders <- entries[dir.exists(entries)]
    files <- c(files, setdiff(entries, folders))
  }
  files
}

# With a checksum, a file that is written again unchanged keeps its stamp.
file_stamps <- function(paths, has_checksum) {
  info <- suppressWarnings(file.info(paths, extra_cols = FALSE))
  stamps <- sprintf("%.0f %.6f", info$size, as.numeric(info$mtime))
  stamps[info$size %in% 0] <- "empty"
  stamps[info$isdir %in% TRUE] <- "folder"
  stamps[is.na(info$size)] <- "absent"
  is_summed <- has_checksum & grepl(" ", stamps)
  stamps[is_summed] <- unname(suppressWarnings(tools::md5sum(paths[is_summed])))
  is_listed <- stamps %in% "folder" & endsWith(paths, "/")
  listing <- \(path) paste0("entries ", vector_checksum(sort(list.files(path), method = "radix")))
  replace(stamps, is_listed, vapply(paths[is_listed], listing, ""))
}

# The paths whose named `stamps` no longer hold.
changed_files <- function(stamps) {
  paths <- as.character(names(stamps))
  paths[!(file_stamps(paths, grepl("^[0-9a-f]{32}$", stamps)) == stamps) %in% TRUE]
}

# Ends an item's notes. Returns the stamps of its `inputs`, and the paths of the files that were
# `written` while it ran. Those are inputs only if they have stayed the same for another item. Also
# returns the paths of its own `outputs`, and of the inputs that are only `guessed`.
files_used <- function() {
  watch <- the$watch
  without_tracing({
    note_pythons_files(watch)
    files <- as.list(watch$files, all.names = TRUE, sorted = TRUE)
    stamps <- vapply(files, `[[`, "", "stamp")
    uses <- lapply(files, function(file) setdiff(file$uses, c("touch", "guess")))
    seen <- names(Filter(\(file) !identical(file$uses, "guess"), files))
    for (folder in names(watch$guesses)) {
      is_seen <- any(is_within(names(stamps)[names(stamps) != folder], folder))
      stamps <- c(stamps, if (!is_seen) watch$guesses[[folder]])
    }
    watch$files <- NULL
    paths <- as.character(names(stamps))
    first_uses <- vapply(uses[paths], \(its) its[1] %||% NA_character_, "")
    is_output <- first_uses %in% "write" | is_within(paths, watch$own) | is_installed_file(paths)
    stamps <- stamps[!is_output]
    is_changed <- names(stamps) %in% changed_files(stamps)
    # What was missing has been made by the item, and what it has read stays an input.
    is_made <- is_changed & stamps == "absent"
    is_written <- is_changed & !is_made & !first_uses[!is_output] %in% c("read", "list")
    inputs <- stamps[!is_made & !is_written]
    list(
      inputs = inputs,
      written = names(stamps)[is_written],
      outputs = c(paths[first_uses %in% "write"], names(stamps)[is_made]),
      guessed = setdiff(names(inputs), seen)
    )
  })
}

# Python cannot call R from its threads, so its notes are taken in at the end.
note_pythons_files <- function(watch) {
  if (is.null(watch$take)) {
    return()
  }
  sys <- reticulate::import("sys")
  watch$installed <- union(watch$installed, short_paths(c(sys$prefix, sys$base_prefix)))
  noted <- watch$take()
  paths <- short_paths(vapply(noted$paths, rawToChar, ""))
  for (i in which(!is_installed_file(paths))) {
    path <- paste0(paths[[i]], if (noted$uses[[i]] == "list") "/")
    is_new <- is.null(watch$files[[path]])
    note_files(paths[[i]], noted$uses[[i]])
    has_changed <- !isTRUE(abs(as.numeric(file.mtime(path)) - noted$times[[i]]) < 1e-5)
    if (is_new && has_changed && !is.null(watch$files[[path]])) {
      watch$files[[path]]$stamp <- if (noted$sizes[[i]] < 0) "absent" else "another"
    }
  }
}
