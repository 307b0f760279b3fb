# Runs a job in the core to its end, and returns its outcome.
#
# Interrupts are held back throughout, except in the user's own code and at the
# points where the core is ready for one. So none can land in the middle of
# tracing, or of writing a snapshot into the model.
drive <- function(job, object, arguments, sources, display, control, call) {
  state <- new.env(parent = emptyenv())
  state$call <- call
  sources <- Filter(Negate(is.null), sources)
  state$drawers <- lapply(sources, new_drawer, control, call)
  if (is_inside_run()) {
    arguments$control$cluster <- FALSE # The others are in the outer run, and so is the port.
    control$on_interrupt <- "signal" # Ctrl-C is meant for the outer run too.
  }
  suspendInterrupts({
    outer <- Sys.getenv("KERASFLEET_INSIDE_RUN", NA)
    on.exit(mark_inside_run(outer))
    mark_inside_run(cluster_identity())
    state$run <- core()$Run(job, object, arguments)
    # Even if a handler of a warning or a message jumps out, the work is kept.
    on.exit(suspendInterrupts(finish_if_left(state)), add = TRUE, after = FALSE)
    finish(state, display)
    outcome <- state$outcome
    if (!is.null(outcome$signal)) {
      end_process(outcome)
    }
  })
  if (outcome$status == "preempted") {
    rlang::interrupt() # This run is inside another, which has the signal and will end R.
  }
  if (!is.null(state$error)) {
    rlang::cnd_signal(state$error)
  }
  if (outcome$status == "interrupted") {
    pass_on_interrupt(outcome, control, arguments$verbose)
  }
  outcome
}

finish <- function(state, display) {
  serve(state, display)
  for (drawer in state$drawers) {
    drawer$close()
  }
  state$outcome <- state$run$outcome()
  if (!is.null(state$outcome$error)) {
    state$error <- state$error %||% core_error(state$outcome$error, state$call)
  }
  the$report <- new_report(state$outcome)
  display(list(what = "done"))
}

finish_if_left <- function(state) {
  if (is.null(state$outcome)) {
    state$run$stop("interrupted")
    finish(state, display = do_nothing)
  }
}

# The one loop: ask the core what is wanted, and provide it.
serve <- function(state, display) {
  advance <- state$run$advance
  batch <- NULL
  repeat {
    request <- advance(batch)
    batch <- NULL
    switch(
      request$what,
      done = break,
      draw = batch <- interruptibly(state, draw(state, request), request),
      call = interruptibly(state, state$run$call()),
      open = interruptibly(state, suspendInterrupts(open_drawers(state))),
      wait = interruptibly(state, NULL),
      print = cat(request$text, file = if (request$stream == "stdout") stdout() else stderr()),
      message = ,
      warning = signal_notice(request),
      display(request)
    )
  }
}

interruptibly <- function(state, code, request = NULL) {
  tryCatch(
    allowInterrupts({
      Sys.sleep(0) # Takes an interrupt that was held back, before `code` begins.
      code
    }),
    interrupt = function(condition) state$run$stop("interrupted"),
    error = function(condition) {
      if (!is.null(request)) {
        condition <- generator_error(request$name, request$number, condition, state$call)
      }
      state$error <- state$error %||% condition
      state$run$stop("failed", cli::ansi_strip(conditionMessage(condition)))
    }
  )
}

draw <- function(state, request) {
  drawer <- state$drawers[[request$source]]
  if (is.null(drawer)) {
    drawn_as_core(the$generators[[request$source]]())
  } else {
    drawer$draw(request)
  }
}

# What answers the core's requests for one source's batches.
new_drawer <- function(source, control, call) {
  if (is.function(source)) {
    plain_drawer(function(request) drawn_as_core(source()))
  } else {
    indexed_drawer(source, control, call)
  }
}

plain_drawer <- function(draw) {
  list(open = do_nothing, draw = draw, close = do_nothing)
}

open_drawers <- function(state) {
  for (drawer in state$drawers) {
    drawer$open()
  }
}

pass_on_interrupt <- function(outcome, control, verbose) {
  if (verbose > 0) {
    cli::cli_inform(
      "Interrupted after {outcome$steps %||% 0} step{?s}; see {.fn fit_report}.",
      class = c("kerasfleet_message_interrupted", "kerasfleet_message")
    )
  }
  if (control$on_interrupt == "signal") {
    rlang::interrupt()
  }
}

# No later line of the script may take the model for finished.
end_process <- function(outcome) {
  problem <- outcome$error$message
  cat(
    sprintf("Ended by signal %d after %d steps.", outcome$signal, outcome$steps %||% 0L),
    problem,
    "\n",
    file = stderr()
  )
  quit(save = "no", status = 128L + outcome$signal, runLast = FALSE)
}
