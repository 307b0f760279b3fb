# What a checkpoint keeps of R's own state. The core gets a function to read each part, and one
# to set it.

# The fields of the core's class `RState`. `sources` are as in drive().
checkpoint_state <- function(callbacks, sources) {
  generators <- Filter(is.function, sources)
  in_generators <- variables_used(generators)
  in_datasets <- variables_used(the$generators)
  functions <- unlist(lapply(callbacks, core()$r_functions_of))
  assigned <- variables_used(functions)$set
  is_shared <- names(assigned) %in% c(in_generators$keys, in_datasets$keys)
  own <- in_generators$set[!names(in_generators$set) %in% names(assigned)]
  packages <- c("kerasfleet", keras_package(), "reticulate")
  list(
    random_stream = random_stream_access(),
    private_members = lapply(callbacks, private_members_access),
    callback_variables = variables_access(assigned[!is_shared]),
    shared_variables = variables_access(assigned[is_shared]),
    source_variables = if (can_set_back(generators, own)) variables_access(own),
    marks_of = \(id) source_marks(sources[[id]] %||% the$generators[[id]], names(assigned)),
    texts_of = fingerprints,
    packages = toString(paste(
      packages,
      lapply(packages, \(name) format(utils::packageVersion(name)))
    )),
    drawn_seed = current_fleet()$drawn_seed
  )
}

random_stream_access <- function() {
  list(
    function() array(globalenv()$.Random.seed %||% integer()),
    function(state) {
      if (length(state)) {
        rlang::env_poke(globalenv(), ".Random.seed", as.integer(state))
        # When a call of Python returns, Rcpp overwrites the variable with the state that R last
        # loaded from it. Drawing nothing has R load it.
        sample.int(1, 0)
      } else {
        set.seed(NULL)
      }
      NULL
    }
  )
}

# The `private` members of a callback that keras3::Callback() has made, or NULL if it has none.
private_members_access <- function(callback) {
  finders <- lapply(core()$r_functions_of(callback), \(fn) attr(environment(fn), "get_private"))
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
    character = list(
      bytes = writeBin(enc2utf8(x), raw(), useBytes = TRUE),
      na = as_parts(is.na(x))
    ),
    writeBin(x, raw(), endian = "little")
  )
  list(type = typeof(x), length = length(x), values = values, attributes = attached)
}

from_parts <- function(parts) {
  x <- switch(
    parts$type,
    `NULL` = return(NULL),
    list = lapply(parts$values, from_parts),
    character = `Encoding<-`(text_from_parts(parts), "UTF-8"),
    readBin(parts$values, parts$type, parts$length, endian = "little")
  )
  attributes(x) <- lapply(parts$attributes, from_parts)
  x
}

# Format 3 has the bytes of each string by themselves, and NULL for NA.
text_from_parts <- function(parts) {
  values <- parts$values
  if (is.null(names(values))) {
    return(vapply(values, \(bytes) if (is.null(bytes)) NA_character_ else rawToChar(bytes), ""))
  }
  texts <- readBin(values$bytes, "character", parts$length)
  replace(texts, from_parts(values$na), NA)
}
