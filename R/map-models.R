# Carries a Keras model from a runner to the session, as the bytes of its .keras file.

# Also has what the core's save_with_r_code() returns. A model that cannot be saved has its
# `weights` instead, and the `problem`.
pack_model <- function(model) {
  path <- withr::local_tempfile(fileext = ".keras")
  packed <- tryCatch(
    c(core()$save_with_r_code(model, path), list(bytes = readBin(path, "raw", file.size(path)))),
    error = function(condition) {
      list(
        weights = reticulate::py_to_r(model$get_weights()),
        problem = conditionMessage(condition)
      )
    }
  )
  packed$functions <- lapply(packed$functions, function(its) replace(its, "fn", c(trimmed(its$fn))))
  packed$is_keras_2 <- any(grepl("[.]engine[.]training[.]Model$", class(model)))
  structure(packed, class = "kerasfleet_packed_model")
}

# Returns a function that does with_models() for any item of the `work`.
model_loader <- function(work, endings) {
  classes <- NULL
  get_classes <- function() classes <<- classes %||% setup_classes(work)
  function(item, outcome) with_models(item, outcome, get_classes, endings)
}

# An item's value, with its models loaded. After a second Ctrl-C, or a scheduler's signal, the rest
# are left as bytes. A stand-in becomes its model's reference, unless it `is_bare`: not inside the
# function by which R knows a model.
with_models <- function(item, outcome, get_classes, endings) {
  substitutes <- list()
  for (packed in outcome$models) {
    check_endings(endings)
    is_wanted <- endings$interrupts < 2 && is.null(endings$signal)
    loaded <- packed$problem %||%
      if (is_wanted) tryCatch(load_packed(packed, get_classes), error = conditionMessage)
    number <- attr(packed$stand_in, "kerasfleet_model")
    if (!is_keras_model(loaded)) {
      substitutes[[number]] <- packed$bytes %||% packed$weights
      if (is_wanted) warn_of_model(item, packed, loaded)
    } else if (isTRUE(packed$is_bare)) {
      substitutes[[number]] <- loaded
    } else {
      reference <- attr(loaded, "py_object") %||% loaded
      list2env(as.list.environment(reference, all.names = TRUE), packed$stand_in)
      attributes(packed$stand_in) <- attributes(reference)
    }
  }
  if (length(substitutes)) replace_stand_ins(outcome$value, substitutes) else outcome$value
}

load_packed <- function(packed, get_classes) {
  path <- withr::local_tempfile(fileext = ".keras")
  writeBin(packed$bytes, path)
  keeping_random_stream({
    # This imports Keras, and loads the R package that gives a model its methods.
    if (packed$is_keras_2) {
      keras::k_floatx()
    } else {
      keras3::config_floatx()
    }
    classes <- if (isTRUE(packed$has_classes)) get_classes()
    core()$load_with_r_code(
      path,
      as.list(packed$functions),
      as.list(classes),
      packed$names,
      packed$outputs
    )
  })
}

# The Python classes among the variables from `.setup`, which the session runs for them.
setup_classes <- function(work) {
  classes <- lapply(unname(run_setup(work$setup, work$setup_seed)), function(x) {
    if (is_keras_class(x)) environment(x)$`__class__` else x
  })
  Filter(function(x) inherits(x, "python.builtin.type"), classes)
}

warn_of_model <- function(item, packed, problem) {
  problem <- substr(cli::ansi_strip(problem), 1, 300)
  text <- if (is.null(packed$bytes)) {
    "A model of item {item} could not be saved, so the list of its weights takes its place."
  } else {
    "A model of item {item} cannot be loaded here, so the bytes of its .keras file take its place."
  }
  cli::cli_warn(
    c(
      text,
      x = "{problem}",
      i = "Define classes such as layers in {.arg .setup}, and return them. Give a class its
           settings as arguments, and not in variables that an item changes."
    ),
    class = c("kerasfleet_warning_model", "kerasfleet_warning")
  )
}

# Puts each of the `substitutes` wherever a model that is still a stand-in is in `x`. The
# environments there have just been read from a file, so they are ours to change.
replace_stand_ins <- function(x, substitutes, seen = new.env(parent = emptyenv())) {
  recur <- function(x) replace_stand_ins(x, substitutes, seen)
  if (inherits(x, "python.builtin.object") || is.environment(x)) {
    number <- attr(attr(x, "py_object") %||% x, "kerasfleet_model")
    if (!is.null(number) || inherits(x, "python.builtin.object")) {
      return(if (is.null(number)) x else substitutes[[number]])
    }
  }
  env <- if (is.environment(x)) {
    x
  } else if (typeof(x) == "closure") {
    environment(x)
  }
  while (!is.null(env) && is_users_environment(env) && is.null(seen[[rlang::obj_address(env)]])) {
    seen[[rlang::obj_address(env)]] <- TRUE
    names <- setdiff(names(env), "...")
    values <- Filter(Negate(rlang::is_missing), mget(names[is_plain_binding(env, names)], env))
    changed <- changes(values, lapply(values, recur))
    rlang::env_unbind(env, names(changed))
    list2env(changed, env)
    env <- parent_of(env)
  }
  if (is.symbol(x) || (is.environment(x) && !is_users_environment(x))) {
    return(x)
  }
  x <- map_elements(x, recur)
  changed <- changes(attributes(x), lapply(attributes(x), recur))
  for (name in names(changed)) {
    attr(x, name) <- changed[[name]]
  }
  x
}
