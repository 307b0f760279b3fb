# Prepares a batch, or a part of one, for reticulate to pass to Python. reticulate passes only
# arrays without a copy, and keeps NA only in doubles. A value that it would convert wrongly,
# such as a factor, is sent as a list with a `.kind`, which the core's batches/leaves.py reads.
as_core <- function(x) {
  if (is.object(x)) {
    return(classed_as_core(x))
  }
  if (is.list(x)) {
    return(list_as_core(x))
  }
  if (is.null(x)) {
    return(NULL)
  }
  if (!is.atomic(x) || is.complex(x)) {
    return(unusable(x))
  }
  shape <- dim(x)
  if (is.null(shape)) {
    # The names of a short vector may be those of the columns of a matrix that it was a row of.
    names <- if (length(x) <= 1e4) names(x)
    dim(x) <- length(x)
  } else {
    names <- dimnames(x)[[length(shape)]]
  }
  if (is.character(x)) {
    x <- text_as_core(x)
  } else if (!is.double(x) && anyNA(x)) {
    storage.mode(x) <- "double"
  }
  if (is.null(names)) x else with_column_names(x, names)
}

# The core matches columns by their names; see its batches/names.py.
with_column_names <- function(value, names) {
  list(.kind = "named", what = "an array", value = value, names = names_as_core(names))
}

# reticulate makes a list of a character vector, unless that has one element.
names_as_core <- function(names) {
  names <- enc2utf8(as.vector(names))
  if (length(names) == 1) list(names) else names
}

classed_as_core <- function(x) {
  if (inherits(x, "python.builtin.object")) {
    if (!inherits(x, "python.builtin.NoneType")) list(.kind = "python", value = x)
  } else if (is.data.frame(x)) {
    columns <- rlang::set_names(as.list(x), make.unique(rlang::names2(x)))
    list(.kind = "frame", columns = lapply(columns, as_core))
  } else if (is.factor(x)) {
    codes <- array(as.integer(x) - 1L, dim(x) %||% length(x))
    list(.kind = "factor", codes = as_core(codes), levels = names_as_core(levels(x)))
  } else if (isS4(x)) {
    s4_as_core(x)
  } else if (inherits(x, "simple_triplet_matrix")) {
    cells <- order(x$i)
    starts <- c(0L, cumsum(tabulate(x$i, x$nrow)))
    sparse_as_core(starts, x$j[cells] - 1L, x$v[cells], c(x$nrow, x$ncol), x$dimnames[[2]])
  } else if (inherits(x, "integer64")) {
    as_core(array(as.double(x), dim(x) %||% length(x)))
  } else if (is.atomic(x) || is.list(x)) {
    as_core(unclass(x))
  } else {
    unusable(x)
  }
}

s4_as_core <- function(x) {
  # A matrix from readRDS() can exist while the Matrix package is not yet loaded.
  if (identical(attr(class(x), "package"), "Matrix")) {
    loadNamespace("Matrix")
  }
  if (inherits(x, "sparseMatrix")) {
    # Converts to the class that stores every value that is not zero. The others may imply
    # some: the ones of a pattern, a unit diagonal, or half of a symmetric matrix.
    for (class in c("CsparseMatrix", "dMatrix", "generalMatrix", "RsparseMatrix")) {
      x <- methods::as(x, class)
    }
    sparse_as_core(x@p, x@j, x@x, x@Dim, x@Dimnames[[2]])
  } else if (inherits(x, "Matrix")) {
    as_core(as.matrix(x))
  } else {
    unusable(x)
  }
}

# A matrix compressed by rows, counted from 0; see the core's batches/sparse.py.
sparse_as_core <- function(starts, columns, values, shape, names) {
  sparse <- list(
    .kind = "sparse",
    what = "a sparse matrix",
    starts = as_core(as.integer(starts)),
    columns = as_core(as.integer(columns)),
    values = as_core(as.double(values)),
    shape = as.list(as.integer(shape))
  )
  if (is.null(names)) sparse else with_column_names(sparse, names)
}

list_as_core <- function(x) {
  values <- lapply(x, as_core)
  names <- names(x)
  if (is.null(names) || rlang::is_dictionaryish(x)) {
    values
  } else {
    list(.kind = "list", names = as.list(rlang::names2(x)), values = unname(values))
  }
}

text_as_core <- function(x) {
  if (anyNA(x)) {
    where <- arrayInd(which(is.na(x))[[1]], dim(x))
    return(list(.kind = "missing text", where = toString(where)))
  }
  x[] <- enc2utf8(x)
  x
}

unusable <- function(x) {
  list(.kind = "other", what = cli::ansi_strip(cli::format_inline("{.obj_type_friendly {x}}")))
}

# Converts what a generator has returned: NULL if it has reached its end, or else a batch for
# the core. A generator of the coro package marks its end with a symbol.
drawn_as_core <- function(value) {
  is_coro_end <- is.symbol(value) && as.character(value) %in% c(".__exhausted__.", "exhausted")
  if (!is_coro_end) as_core(value)
}
