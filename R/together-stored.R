# The plain R object that fit_together() returns. Users store it, so its form has a version.
#
# All is in the column `.member`, so that it survives whatever is done to the rows. In version 1,
# each element has:
# * `weights`: the bytes of the model's weights, one after another.
# * `history`: each log, by epoch. `status` and `epoch` are as in their columns.
# * `held_out`, the numbers of its fold's rows, and its `predictions` for those.
# * `outputs`: if the model has code of the user's, what it gives for made-up inputs.
# * `source`: an environment that the members of one model share, and that a file holds once.
#
# A source has the `version`, the grid's row as `setting`, the `arguments` and the `seed` for
# `build`, the number of the data's `rows`, and the core's `design` of the model. All of one call
# have the same `shared`, with a hash of the `data` and, where a design is not whole, `build` as a
# `parcel`. `package` has a session that reads the file load this package.
fits_version <- 1L

new_fits <- function(value, grid, taken, builds, folds, build, x) {
  rows <- count_rows(x)
  shared <- rlang::new_environment(list(data = rlang::hash(x)))
  if (!all(nzchar(vapply(value$designs, `[[`, "", "whole")))) {
    shared$parcel <- as_parcel(build, \(value) without_rows(value, rows))
    shared$live <- rlang::new_weakref(shared, build) # A file leaves its value out.
  }
  sources <- lapply(seq_along(value$designs), function(number) {
    row <- builds$row[[number]]
    source <- list(version = fits_version, design = value$designs[[number]], package = topenv())
    source <- c(source, list(setting = grid[row, , drop = FALSE], rows = rows, shared = shared))
    source <- c(source, list(arguments = grid_arguments(taken, row), seed = builds$seed[[number]]))
    list2env(source, parent = emptyenv())
  })
  field <- function(name, type) vapply(value$members, `[[`, type, name)
  fold <- (field("number", 0L) - 1L) %% length(folds$rows) + 1L
  number <- (field("number", 0L) - 1L) %/% length(folds$rows) + 1L
  members <- Map(as.list(value$members), fold, number, f = function(member, fold, number) {
    member$history <- lapply(member$history, \(log) if (length(dim(log)) == 1) c(log) else log)
    member$number <- NULL
    own <- list(held_out = folds$rows[[fold]][[2]], source = sources[[number]])
    structure(c(member, own), class = "kerasfleet_member")
  })
  fits <- c(
    grid[builds$row[number], , drop = FALSE],
    list(fold = folds$name[fold], run = builds$run[number], seed = builds$seed[number]),
    list(status = field("status", ""), epoch = field("epoch", 0L))
  )
  logs <- lapply(rlang::set_names(log_names(members)), log_column, members)
  fits <- c(fits, logs, list(.member = structure(members, class = c("kerasfleet_members", "list"))))
  names(fits) <- make.unique(names(fits))
  fits <- structure(fits, class = c("kerasfleet_fits", "data.frame"), row.names = seq_along(fold))
  fits <- fits[order(builds$row[number], fits$run, fold), ]
  rownames(fits) <- NULL
  fits
}

# What a stored `build` gets for a variable. A table as long as the data keeps only its columns.
without_rows <- function(value, rows) {
  if (rlang::is_bare_list(value)) {
    return(map_elements(value, \(part) without_rows(part, rows)))
  }
  if (inherits(value, "python.builtin.object") || is.function(value) || is.environment(value)) {
    return(value)
  }
  if (length(dim(value)) >= 2 && nrow(value) >= rows) {
    return(utils::head(value, 0))
  }
  if (is.atomic(value) && length(value) == rows) value[0] else value
}

log_names <- function(members) {
  as.character(unique(unlist(lapply(members, \(member) names(member$history)))))
}

# A log that has several values, such as one for each class, makes a list.
log_column <- function(name, members) {
  values <- lapply(members, function(member) {
    log <- member$history[[name]]
    if (is.null(log)) NA_real_ else matrix(log, NROW(log))[member$epoch, ]
  })
  if (all(lengths(values) == 1)) as.double(values) else I(values)
}

members_of <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  members <- if (is.data.frame(x)) unclass(x[[".member"]])
  if (is.data.frame(x) && (!nrow(x) || is.null(members))) {
    abort_argument(
      "{.arg {arg}} has no {if (nrow(x)) 'column `.member`' else 'rows'}.",
      call = call
    )
  }
  if (!length(members) || !all(vapply(members, inherits, TRUE, "kerasfleet_member"))) {
    what <- "one or more rows from fit_together(), with their column `.member`"
    abort_must_be(x, what, arg = arg, call = call)
  }
  if (any(vapply(members, \(member) member$source$version, 0L) > fits_version)) {
    abort_network(
      c("The fits were stored by a later release of kerasfleet.", i = "Update kerasfleet."),
      call = call
    )
  }
  members
}

# A Keras model with the member's weights. Each way of making one is tried, until one computes what
# the member did.
member_model <- function(member, call) {
  check_not_forked(call = call)
  local_random_streams()
  source <- member$source
  from_design <- function(design) if (nzchar(design)) core()$model_of_design(design)
  from_build <- function(build) call_build(build, source$arguments, source$seed, "", call)
  ways <- list(
    \() from_design(source$design$whole),
    \() from_build(unserialize(source$shared$parcel)),
    \() from_build(rlang::wref_value(source$shared$live)),
    \() from_design(source$design$layers)
  )
  errors <- list()
  for (way in ways) {
    model <- tryCatch(
      {
        model <- suppressWarnings(way())
        own <- member[c("weights", "outputs")]
        if (!is.null(model) && core()$give_member(model, own, source$design)) model
      },
      error = function(error) {
        errors <<- c(errors, list(error))
        NULL
      }
    )
    if (!is.null(model)) {
      return(model)
    }
  }
  abort_network(
    c(
      "{.arg build} no longer makes the model that was trained.",
      i = "A stored result lacks the Python objects that {.arg build} uses, and the data's rows.
           Define those objects again, and have {.arg build} use numbers that were computed before."
    ),
    parent = if (length(errors)) errors[[1]],
    call = call
  )
}

# dplyr keeps a data frame's class, unless that is grouped.
still_fits <- function(result) {
  has_members <- is.data.frame(result) && ".member" %in% names(result)
  if (has_members) structure(result, class = union("kerasfleet_fits", class(result))) else result
}

#' @exportS3Method dplyr::group_by
group_by.kerasfleet_fits <- function(.data, ...) still_fits(NextMethod())

#' @exportS3Method dplyr::ungroup
ungroup.kerasfleet_fits <- function(x, ...) still_fits(NextMethod())

#' @exportS3Method dplyr::dplyr_row_slice
dplyr_row_slice.kerasfleet_fits <- function(data, i, ...) still_fits(NextMethod())

#' @exportS3Method dplyr::dplyr_col_modify
dplyr_col_modify.kerasfleet_fits <- function(data, cols) still_fits(NextMethod())

#' @exportS3Method dplyr::dplyr_reconstruct
dplyr_reconstruct.kerasfleet_fits <- function(data, template) still_fits(NextMethod())

#' @export
`[.kerasfleet_fits` <- function(x, ...) still_fits(NextMethod())

#' @export
`names<-.kerasfleet_fits` <- function(x, value) still_fits(NextMethod())

#' @export
format.kerasfleet_members <- function(x, ...) rep("<member>", length(x))

#' @export
`[.kerasfleet_members` <- function(x, ...) structure(NextMethod(), class = class(x))

#' @export
print.kerasfleet_member <- function(x, ...) {
  cat(sprintf("<kerasfleet_member> %s, with the weights of epoch %d\n", x$status, x$epoch))
  invisible(x)
}
