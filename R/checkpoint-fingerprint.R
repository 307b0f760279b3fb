# Lines of text that tell a function from others, and are the same in every session. They cover its
# code, without comments or layout, and the user's variables that it refers to. A checkpoint is
# compared with these lines only where what the model computes cannot be: if it is of format 2 or 3,
# or if the model is large and the libraries have changed. The lines also tell one function for
# a schedule of the learning rate from another. A change to the lines needs a new format.
#
# The lines leave out what may change while a function stays the same loss: environments,
# attributes, the variables that it sets with `<<-`, and the fields of a list that it does not name.
# `format_2` gives the lines as that format of checkpoints had them.
fingerprint <- function(x, format_2 = FALSE, depth = 0) {
  if (inherits(x, "python.builtin.object") || depth > 5) {
    NULL
  } else if (is.primitive(x)) {
    if (!format_2) deparse(x)
  } else if (is.function(x)) {
    code <- code_of(x)
    used <- lapply(unchanging_paths(code, format_2), users_value, environment(x))
    c(trimws(deparse(code, width.cutoff = 500)), fingerprint(used, format_2, depth))
  } else if (is.list(x)) {
    unlist(lapply(unclass(x), fingerprint, format_2, depth + 1), use.names = FALSE)
  } else {
    sample_of(x)
  }
}

unchanging_paths <- function(code, format_2) {
  found <- outer_variables(code, format_2)
  Filter(function(path) !path[[1]] %in% found$set, found$read)
}

sample_of <- function(x) {
  if (is.atomic(x) && length(x)) c(length(x), as.character(evenly_spaced(x)))
}

# All of a vector's elements, or 10,000 of them.
evenly_spaced <- function(x) {
  .subset(x, round(seq(1, length(x), length.out = min(length(x), 10000))))
}

# The texts of a function for the core: today's, and that of format 2.
fingerprints <- function(fn) {
  vapply(c(FALSE, TRUE), \(format_2) paste(fingerprint(fn, format_2), collapse = "\n"), "")
}
