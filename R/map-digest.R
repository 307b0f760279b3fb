# Describes all that decides an item's result, in a form that is the same in every session. A
# description is a vector of checksums, each named by what a message calls that part. Stored results
# are found by it, so a change here needs a new format.

# The parts that all items share. `labels` is as in describe_variables().
describe_map <- function(work, labels) {
  variables <- captured_variables(work$capture)
  keras <- keras_settings()$read()
  keras <- keras[!names(keras) %in% c("interactive_logging", "traceback_filtering")]
  settings <- c(
    list(
      "`seed`" = work$seed,
      "`devices_each`" = work$devices_each,
      "the backend" = chosen_backend()
    ),
    list("the kinds of random numbers" = RNGkind()),
    with_label("Keras's setting `%s`", keras),
    with_label("the package that provides `%s`", as.list(work$capture$from_packages))
  )
  c(
    describe_variables(variables, labels),
    vapply(settings, digest_of, ""),
    describe_named(variables, c("contrasts", "na.action"))
  )
}

with_label <- function(template, values) {
  rlang::set_names(values, sprintf(template, names(values)))
}

# The options and the environment variables that the `variables` name, and the options `also`.
describe_named <- function(variables, also = NULL, symbols = code_facts(variables, "symbols")) {
  names <- intersect(names(.Options), c(also, named_strings(variables)))
  settings <- c(
    with_label("the option `%s`", lapply(rlang::set_names(names), getOption)),
    with_label("the environment variable `%s`", as.list(named_environment(variables, symbols)))
  )
  vapply(settings, digest_of, "")
}

# One part for each name among these records of a capture. An environment has an address that is
# other in each session, so it gets a label: the name of the first variable that leads to it.
# `labels` has those that have been given so far, by the environments' ids.
describe_variables <- function(variables, labels) {
  variables <- Filter(function(variable) is.null(variable$problem), variables)
  names <- vapply(variables, function(variable) variable$binding$name, "")
  digests <- vapply(variables, FUN.VALUE = "", function(variable) {
    binding <- variable$binding
    count <- 0
    label_of <- function(id) {
      labels[[id]] <- labels[[id]] %||% paste(home, binding$name, count <<- count + 1)
    }
    home <- ""
    home <- if (binding$home %in% fixed_ids) binding$home else label_of(binding$home)
    digest_of(list(home, isTRUE(binding$active), binding$value), label_of)
  })
  is_root <- vapply(variables, function(variable) variable$binding$home == "roots", TRUE)
  parts <- sprintf("`%s`", names)
  parts[is_root] <- root_labels[names[is_root]]
  vapply(split(unname(digests), factor(parts, unique(parts))), digest_of, "")
}

root_labels <- c(
  .f = "`.f`",
  .x = "the item",
  .arguments = "`...`",
  .setup = "`.setup`",
  options = "an option that is a function",
  methods = "the registered S3 methods"
)

# A checksum of a value. Of a function it covers the code, without comments or layout, and which
# environment has each variable that the code names.
digest_of <- function(x, label_of = function(id) "") {
  label <- function(env) {
    if (!is_users_environment(env)) {
      return(environmentName(env))
    }
    id <- environment_id(env)
    if (id == "global") environmentName(globalenv()) else label_of(id)
  }
  of_code <- function(code, names, env) {
    exactly <- c("keepNA", "keepInteger", "niceNames", "showAttributes", "digits17")
    homes <- vapply(names, function(name) label(binding_env(name, env)), "", USE.NAMES = FALSE)
    c(trimws(deparse(code, width.cutoff = 500, control = exactly)), homes)
  }
  of <- function(x) {
    others <- attributes(x)
    others <- others[!names(others) %in% c("srcref", "srcfile", "wholeSrcref", ".Environment")]
    content <- if (is.atomic(x)) {
      vector_checksum(x)
    } else if (is.list(x)) {
      vapply(unclass(x), function(part) if (missing(part)) "" else of(part), "", USE.NAMES = FALSE)
    } else if (typeof(x) == "environment") {
      label(x)
    } else if (typeof(x) == "closure") {
      of_code(code_of(x), outer_names(outer_variables(code_of(x))), environment(x))
    } else if (is.language(x) || is.primitive(x)) {
      env <- attr(x, ".Environment")
      of_code(x, if (is.environment(env)) all.names(x, unique = TRUE), env)
    }
    others <- others[order(as.character(names(others)), method = "radix")]
    vector_checksum(c(typeof(x), length(content), content, names(others), vapply(others, of, "")))
  }
  of(x)
}

# Covers a vector's elements, and not its attributes. A long one goes in pieces, to spare memory.
vector_checksum <- function(x) {
  of_piece <- function(start) {
    piece <- unname(.subset(x, start + seq_len(min(length(x) - start, 2^20))))
    bytes <- serialize(if (is.character(piece)) enc2utf8(c(piece)) else c(piece), NULL, version = 2)
    bytes[1:14] <- as.raw(0) # These name the version of R.
    cli::hash_raw_md5(bytes)
  }
  x <- unclass(x)
  if (length(x) <= 2^20) {
    return(of_piece(0))
  }
  vector_checksum(vapply(seq(0, length(x) - 1, 2^20), of_piece, ""))
}
