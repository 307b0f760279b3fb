# Reads the results that fleet_map() has stored in format 1.
#
# A file is an .rds of a list: the item's serialized `outcome`, and the `checksum` of those bytes.
# Its name has a hash of the item, the code and the code's variables, and of nothing else. Its item
# ran without the session's options, methods and Keras settings.

# As use_stored(). It takes an item's outcome only if that is sure to be right.
use_format_1 <- function(store, item) {
  work <- store$work
  shared <- list(work$fn, work$arguments, list(work$seed, work$devices_each, chosen_backend()))
  store$format_1_hash <- store$format_1_hash %||% format_1_hash(shared)
  hash <- format_1_hash(list(store$format_1_hash, work$items[[item]]))
  path <- file.path(store$folder, sprintf("item-%d-%s.rds", item, hash))
  doubts <- if (anyNA(c(hash, store$format_1_hash))) {
    "a function that the code holds"
  } else if (!file.exists(path)) {
    return(list(changed = "the code, its variables, the item or `seed`"))
  } else {
    format_1_doubts(store, item, file.mtime(path))
  }
  if (length(doubts)) {
    return(list(changed = sprintf("perhaps %s (an earlier release did not record it)", doubts)))
  }
  stored <- tryCatch(readRDS(path), error = do_nothing, warning = do_nothing)
  bytes <- if (is.list(stored)) stored$outcome
  if (is.raw(bytes) && identical(stored$checksum, cli::hash_raw_md5(bytes))) {
    return(list(outcome = format_1_outcome(unserialize(bytes)$value)))
  }
  warn_of_damage(path)
  NULL
}

# What may have made an item's result other than it would be now, and is not in its hash.
format_1_doubts <- function(store, item, written_at) {
  work <- store$work
  variables <- c(captured_variables(work$capture), item_variables(work, item))
  symbols <- code_facts(variables, "symbols")
  usual <- list(contrasts = c(unordered = "contr.treatment", ordered = "contr.poly"))
  usual <- with_label("the option `%s`", c(usual, na.action = "na.omit"))
  parts <- store$parts[[item]]
  parts <- parts[!parts %in% vapply(usual, digest_of, "")]
  names <- vapply(variables, function(variable) variable$binding$name, "")
  is_global <- vapply(variables, function(variable) variable$binding$home == "global", TRUE)
  files <- named_files(store, item)
  c(
    grep("^(the option|the environment variable|Keras's setting)", names(parts), value = TRUE),
    if (length(work$capture$variables[["roots methods"]]$value)) "a registered S3 method",
    sprintf("`%s`", setdiff(grep(".[.].", names, value = TRUE), c(symbols, ".Random.seed"))),
    sprintf("`%s`", setdiff(names[is_global], names(globalenv()))),
    if (!is.null(work$setup) || length(work$globals)) "`.setup` or `.globals`",
    if (any(grepl("^(Sys[.](get|set)env|options|config_(set|enable|disable).*)$", symbols))) {
      "a setting that the code reads or sets"
    },
    sprintf("the file %s", files[file.info(files)$ctime > written_at])
  )
}

# A packed model of this format is an element of a list, and has its R losses by name.
format_1_outcome <- function(value) {
  models <- list()
  replace_models <- function(x) {
    if (!inherits(x, "kerasfleet_packed_model")) {
      return(map_elements(x, replace_models))
    }
    x$functions <- unname(Map(
      \(name, fn) list(key = name, name = name, fn = fn),
      names(x$losses),
      x$losses
    ))
    x$is_bare <- TRUE
    x$stand_in <- new_stand_in(length(models) + 1)
    models[[length(models) + 1]] <<- x
    x$stand_in
  }
  list(value = replace_models(value), models = models)
}

# NA if other code could have the same hash. The hash does not tell R's built-in functions apart.
# Nor does it say which function or environment is meant when one is met again, unless by the same
# name.
format_1_hash <- function(value) {
  rlang::check_installed(c("codetools", "globals (>= 0.18.0)"), "to find results of format 1.")
  seen <- places <- list()
  is_clear <- TRUE
  is_new <- function(x, place) {
    is_seen <- any(vapply(seen, rlang::is_reference, TRUE, x))
    is_clear <<- is_clear && (!is_seen || (!is.null(place) && place %in% places))
    seen[[length(seen) + 1]] <<- x
    places <<- c(places, place)
    !is_seen
  }
  used_by <- function(code, env) {
    fn <- rlang::new_function(NULL, code, env)
    names <- lapply(c("ordered", "dfs"), function(method) {
      globals::findGlobals(fn, method = method, dotdotdot = "return")
    })
    names <- c(unlist(names), suppressWarnings(codetools::findGlobals(fn)))
    names <- sort(unique(sub("^[.][.][0-9]+$", "...", names)), method = "radix")
    of_name <- \(name) {
      hash(users_value(name, env), paste(environment_id(binding_env(name, env)), name))
    }
    list(trimws(deparse(code, width.cutoff = 500)), lapply(names, of_name))
  }
  hash <- function(x, place = NULL) {
    is_clear <<- is_clear && !is.primitive(x)
    content <- if (typeof(x) == "closure") {
      if (is_new(x, place)) used_by(code_of(x), environment(x))
    } else if (is.environment(x)) {
      if (is_users_environment(x) && is_new(x, place)) hash(variables_of(x))
    } else if (is.language(x)) {
      used_by(x, environment(x) %||% emptyenv())
    } else if (is.list(x) || isS4(x)) {
      parts <- if (is.list(x)) unname(lapply(unclass(x), hash))
      list(parts, names(attributes(x)), unname(lapply(attributes(x), hash)))
    } else if (is.atomic(x)) {
      x
    }
    # The first 14 bytes of a serialized value name the version of R.
    cli::hash_raw_md5(serialize(content, NULL, version = 2)[-(1:14)])
  }
  result <- hash(value)
  if (is_clear) result else NA
}

variables_of <- function(env) {
  lapply(rlang::set_names(sort(names(env), method = "radix")), \(name) {
    read_binding(name, env)$value
  })
}
