# What a checkpoint keeps of R's own state. The core gets a function to read each part, and one
# to set it.

# R's random stream, which a model's `preprocess_samples()` may draw from.
random_stream_access <- function() {
  list(
    function() array(globalenv()$.Random.seed %||% integer()),
    function(state) {
      if (length(state)) {
        rlang::env_poke(globalenv(), ".Random.seed", as.integer(state))
        # When a call of Python returns, Rcpp overwrites the variable with the state that R last
        # loaded from it. Drawing nothing has R load it.
        sample.int(1, 0)
      }
      NULL
    }
  )
}

# The `private` members of a callback that keras3::Callback() has made, or NULL if it has none.
private_members_access <- function(callback) {
  finders <- lapply(core()$r_methods_of(callback), \(fn) attr(environment(fn), "get_private"))
  envs <- lapply(unique(Filter(is.function, finders)), function(find) find(callback))
  if (!length(envs)) {
    return(NULL)
  }
  # A class and the one that it inherits from each have members of their own.
  members <- function(i) {
    names <- Filter(\(name) !bindingIsActive(name, envs[[i]]), ls(envs[[i]], all.names = TRUE))
    values <- Filter(is_plain, mget(names, envs[[i]]))
    rlang::set_names(lapply(values, as_parts), sprintf("%d$%s", i, names(values)))
  }
  list(
    function() do.call(c, lapply(seq_along(envs), members)),
    function(stored) {
      for (key in names(stored)) {
        env <- envs[as.integer(sub("[$].*", "", key))][[1]]
        name <- sub("^[0-9]+[$]", "", key)
        if (is.environment(env) && is_plain(env[[name]])) {
          env[[name]] <- from_parts(stored[[key]])
        }
      }
    }
  )
}

# Whether a value is only data: vectors and lists, with such values as their attributes.
is_plain <- function(x) {
  parts <- c(if (typeof(x) == "list") unclass(x), attributes(x))
  (is.null(x) || is.atomic(x) || typeof(x) == "list") && all(vapply(parts, is_plain, TRUE))
}

# A plain value as lists of text and bytes, which Python and JSON leave exactly as they are.
# Unlike the result of serialize(), they cannot be made to run code when they are read.
as_parts <- function(x) {
  attached <- lapply(attributes(x), as_parts)
  attributes(x) <- NULL
  values <- switch(
    typeof(x),
    `NULL` = NULL,
    list = lapply(x, as_parts),
    character = lapply(enc2utf8(x), \(text) if (!is.na(text)) charToRaw(text)),
    writeBin(x, raw(), endian = "little")
  )
  list(type = typeof(x), length = length(x), values = values, attributes = attached)
}

from_parts <- function(parts) {
  as_text <- \(bytes) if (is.null(bytes)) NA_character_ else `Encoding<-`(rawToChar(bytes), "UTF-8")
  x <- switch(
    parts$type,
    `NULL` = return(NULL),
    list = lapply(parts$values, from_parts),
    character = vapply(parts$values, as_text, ""),
    readBin(parts$values, parts$type, parts$length, endian = "little")
  )
  attributes(x) <- lapply(parts$attributes, from_parts)
  x
}
