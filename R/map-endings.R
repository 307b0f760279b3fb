# Counts the `interrupts` of a fleet_map(), and notes a scheduler's `signal`. Interrupts are held
# back, and counted only at check_endings(). So at no moment can an interrupt lose a result.
#
# R cannot catch a scheduler's signal, so Python does. Where reticulate provides Python, Keras's
# package must first have said what it needs.
listen_for_endings <- function() {
  if (is.null(chosen_python()) && !nzchar(Sys.getenv("RETICULATE_PYTHON"))) {
    loadNamespace(keras_package())
  }
  listener <- import_core("kerasfleet.ending.between_runs")$Listener()
  rlang::new_environment(list(
    heard = listener$heard,
    close = listener$close,
    is_nested = listener$is_nested,
    interrupts = 0
  ))
}

# Notes a Ctrl-C or a scheduler's signal, after a sleep of so many `seconds`. Returns whether there
# has been either. Any other Sys.sleep() would be broken off, even while interrupts are held back.
check_endings <- function(endings, seconds = 0) {
  endings$signal <- endings$heard()
  tryCatch(allowInterrupts(Sys.sleep(seconds)), interrupt = \(condition) count_interrupt(endings))
  endings$interrupts > 0 || !is.null(endings$signal)
}

count_interrupt <- function(endings) endings$interrupts <- endings$interrupts + 1

# It is safe to call this twice.
stop_listening <- function(endings) {
  endings$close()
  endings$signal <- endings$heard()
}
