# The code that runs inside a runner: a child of fleet_map() (see child-process.R), which has a
# fleet of its own. The other side is in map-station.R.

runner_ways_out <- list(
  unsendable = "Make, load or open it in `.setup`, or inside `.f`.",
  missing = "Add its name to `.globals`, or make it in `.setup`."
)

# The first request sets the runner up. Each later one is an order for an item.
serve_items <- function() {
  runner <- new_child(runner_ways_out)
  runner$channel <- open_session_channel()
  runner$collect_at <- elapsed() + 2
  serve_session(runner$channel, function(request) {
    if (!is.null(runner$setup)) {
      return(fill_item_order(runner, request))
    }
    runner$outcome_file <- request$outcome_file
    runner$setup <- keeping_conditions(refusing_guarded(runner, prepare_runner(runner, request)))
    list()
  })
}

# The item's outcome goes into a file, since it may be large, and a checkpoint keeps that very file.
fill_item_order <- function(runner, order) {
  error <- runner$setup$error
  outcome <- if (is.null(error)) {
    run_item(runner, order)
  } else {
    list(error = as_setup_error(error), is_fatal = TRUE)
  }
  if (!is.null(the$fleet$lost_machine)) {
    return(list(lost_machine = the$fleet$lost_machine))
  }
  outcome$conditions <- c(runner$setup$conditions, outcome$conditions)
  runner$setup$conditions <- NULL
  partial <- paste0(runner$outcome_file, "-partial")
  write_outcome(outcome, partial)
  outcome <- NULL
  end_output()
  file.rename(partial, runner$outcome_file)
  if (is.null(error) && !clean_runner(runner)) {
    learnt <- list(namespaces = loadedNamespaces(), has_python = has_python())
    return(list(is_spent = TRUE, learnt = learnt))
  }
  collect_garbage(runner)
  list()
}

# `own$learnt` is what a spent runner of the station had come to load. This one loads it at once.
prepare_runner <- function(runner, own) {
  plan <- read_value(own$plan)
  runner$plan <- plan[names(plan) != "update"]
  the$fleet <- new_fleet()
  the$fleet$devices <- own$devices
  the$fleet$launcher <- own$launcher
  the$fleet$is_seeded <- plan$is_seeded
  the$fleet$channel <- runner$channel
  suppressPackageStartupMessages({
    follow_python_wishes(plan$python)
    lapply(own$learnt$namespaces, requireNamespace, quietly = TRUE)
    apply_update(runner, plan$update)
    plan$update <- NULL
    enter_state(runner)
    runner$seed <- plan$setup_seed
    when_keras_starts(function() restart_keras(runner))
    if (plan$starts_keras || isTRUE(own$learnt$has_python)) {
      start_keras(plan$python$keras)
      restart_keras(runner)
    }
  })
  tell_session(runner$channel, list()) # The runner has started, and `.setup` has no time limit.
  use_random_kinds(plan$kinds)
  if (plan$notes_files) {
    watch_files(plan$own_folders)
    start_noting_files()
  }
  runner$provided <- run_setup(runner$roots$.setup, plan$setup_seed)
  runner$files <- if (plan$notes_files) files_used()
  provide_variables(runner)
  if (!is.null(runner$restart_keras)) {
    runner$restart_keras <- keras_settings()$Baseline(keras_settings()$read())$restore
  }
  note_baseline(runner)
}

# Setting a seed makes Keras import all that it later needs for that, and sets variables.
start_keras <- function(package) {
  if (package == "keras3") {
    keras3::set_random_seed(0)
  } else {
    keras::keras$utils$set_random_seed(0L)
  }
}

# Makes Keras's settings, names and random numbers independent of the items before.
restart_keras <- function(runner) {
  runner$restart_keras <- runner$restart_keras %||%
    keras_settings()$Baseline(runner$state$keras)$restore
  runner$restart_keras(runner$seed)
}

as_setup_error <- function(error) {
  if (inherits(error, "kerasfleet_error_variable")) {
    return(error)
  }
  message <- "A process of fleet_map() could not be set up, or `.setup` failed."
  rlang::error_cnd(error_class("setup"), message = message, parent = without_python(error))
}

# Returns the item's `value` or `error`, and its `conditions`. For a checkpoint it adds the `files`
# of files_used(), and the versions of the `packages`. An order may have the stamps of the files
# that a result was `stored` with. If those hold, it only says that this result `is_current`.
run_item <- function(runner, order) {
  if (!is.null(order$stored) && !length(changed_files(order$stored))) {
    return(list(is_current = TRUE))
  }
  if (runner$plan$notes_files) {
    start_noting_files(order$strings)
  }
  note <- function(condition) {
    if (runner$plan$has_logs) {
      log_condition(condition)
    }
    if (inherits(condition, c("kerasfleet_message_installing", "kerasfleet_message_launcher"))) {
      tell_session(runner$channel, list(note = strtrim(trimws(conditionMessage(condition)), 60)))
    }
  }
  outcome <- keeping_conditions(
    note = note,
    refusing_guarded(runner, {
      item <- order$value
      if (!is.null(order$update)) {
        apply_update(runner, order$update)
        item <- runner$roots$.x
      }
      the$report <- NULL
      runner$seed <- order$seed
      the$fleet$drawn_seed <- if (!runner$plan$is_seeded) order$seed
      if (!is.null(runner$restart_keras)) {
        restart_keras(runner)
      }
      use_random_kinds(runner$plan$kinds)
      set.seed(order$seed)
      fn <- with_variables(runner$roots$.f, runner$provided)
      arguments <- c(list(fn, item), runner$roots$.arguments)
      without_tensors(do.call(call_on_item, arguments, quote = TRUE, envir = globalenv()))
    })
  )
  if (runner$plan$notes_files) {
    outcome$files <- Map(c, files_used(), runner$files)
    outcome$packages <- loaded_versions()
  }
  if (!is.null(outcome$error)) {
    outcome$error <- without_python(outcome$error)
    note(outcome$error)
  }
  outcome
}

# The frame from which `.f` is called sees the user's variables and methods, and none of ours.
call_on_item <- function(.f, .x, ...) forceAndCall(1, .f, .x, ...)
environment(call_on_item) <- globalenv()

log_condition <- function(condition) {
  kind <- intersect(c("warning", "error"), class(condition))
  text <- sub("\n$", "", conditionMessage(condition))
  cat(c(warning = "Warning: ", error = "Error: ")[kind], text, "\n", sep = "", file = stderr())
}

end_output <- function() {
  while (sink.number()) {
    sink()
  }
  sink(type = "message")
}

# Undoes what an item has changed, and returns whether it could.
clean_runner <- function(runner) {
  restore <- function() {
    restore_baseline(runner)
    TRUE
  }
  !is_spent(runner) && tryCatch(restore(), error = function(condition) FALSE)
}

# R does not know how much memory an old item's models hold in Python, or on a device. Collecting
# takes at most a twentieth of the time.
collect_garbage <- function(runner) {
  if ((began <- elapsed()) > runner$collect_at) {
    gc()
    runner$collect_at <- began + 20 * (elapsed() - began)
  }
}

# In a runner, tells the session that a fit has ended an epoch. Elsewhere it does nothing.
tell_map_of_epoch <- function(epoch, epochs) {
  if (!is.null(channel <- current_fleet()$channel)) {
    tell_session(channel, list(note = paste0("epoch ", epoch, "/", epochs)))
  }
}
