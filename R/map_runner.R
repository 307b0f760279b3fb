# The code that runs inside a runner: an R process of fleet_map(), which is a child (see child.R)
# and has a fleet of its own. The other side is in map_station.R.

# A runner prints this byte after each item, which ends its station's wait.
wake_up_byte <- as.raw(6)

runner_ways_out <- list(
  unsendable = "Make, load or open it in `.setup`, or inside `.f`.",
  missing = "Add its name to `.globals`, or make it in `.setup`."
)

# Runs an item for each line of input. The item's order and its outcome are files in `folder`.
serve_items <- function(folder) {
  runner <- new_child(runner_ways_out)
  runner$file <- function(name) file.path(folder, name)
  runner$collect_at <- elapsed() + 2
  early <- keeping_conditions(refusing_guarded(runner, prepare_runner(runner)))
  while (length(readLines("stdin", 1))) {
    order <- read_value(runner$file("order"))
    outcome <- if (is.null(early$error)) {
      run_item(runner, order)
    } else {
      list(error = as_setup_error(early$error), is_fatal = TRUE)
    }
    outcome$conditions <- c(early$conditions, outcome$conditions)
    early$conditions <- order <- NULL
    write_outcome(outcome, runner$file("partial"))
    outcome <- NULL
    end_output(runner)
    file.rename(runner$file("partial"), runner$file("outcome"))
    cat(rawToChar(wake_up_byte))
    if (is.null(early$error) && !clean_runner(runner)) {
      break
    }
    collect_garbage(runner)
  }
}

# `own$learnt` is what earlier runners of the station came to load; see clean_runner().
prepare_runner <- function(runner) {
  own <- read_value(runner$file("own"))
  plan <- read_value(own$plan)
  runner$plan <- plan[names(plan) != "update"]
  the$fleet <- new_fleet()
  the$fleet$devices <- own$devices
  the$fleet$is_seeded <- plan$is_seeded
  the$fleet$epoch_file <- runner$file("epoch")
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
  file.create(runner$file("started"))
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
  note <- if (runner$plan$has_logs) log_condition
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
    if (!is.null(note)) note(outcome$error)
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

end_output <- function(runner) {
  while (sink.number()) {
    sink()
  }
  sink(type = "message")
  unlink(runner$file("epoch"))
}

# Undoes what an item has changed, and returns whether it could. If not, the file "spent" tells the
# station why this runner ends, and what the next should load from the start.
clean_runner <- function(runner) {
  restore <- function() {
    restore_baseline(runner)
    TRUE
  }
  is_clean <- !is_spent(runner) && tryCatch(restore(), error = function(condition) FALSE)
  if (!is_clean) {
    learnt <- list(namespaces = loadedNamespaces(), has_python = has_python())
    write_value(learnt, runner$file("spent"))
  }
  is_clean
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
  if (!is.null(file <- current_fleet()$epoch_file)) {
    suppressWarnings(try(writeLines(paste0(epoch, "/", epochs), file), silent = TRUE))
  }
}
