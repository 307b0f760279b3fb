# Has the core run a `job` ("fit", "evaluate", "predict", "sweep" or "together") to its end. Returns
# the run's `report`, and its `value`: the logs of an evaluation, the predictions, or the losses of
# a sweep.
#
# `sources` are the R generators and batch_source() objects, under the names by which the core
# asks for their batches. `display` is from new_display(). With `has_viewer`, R is to serve the
# pages of a live plot meanwhile. `keep(report, value)` may add to the report, however the run ends.
#
# Interrupts are suspended throughout, except in the user's own code and at the points where
# the core is ready for one. So none can land in the middle of tracing, or of writing a
# snapshot into the model.
drive <- function(
  job,
  object,
  arguments,
  sources,
  display,
  has_viewer = FALSE,
  keep = function(report, value) report,
  call = caller_env()
) {
  state <- new.env(parent = emptyenv())
  state$served_at <- if (has_viewer) elapsed()
  state$keep <- keep
  state$call <- rlang::error_call(call)
  sources <- Filter(Negate(is.null), sources)
  state$suppliers <- lapply(sources, new_supplier, arguments$control, state$call)
  # What follows Ctrl-C is for R to do, so this is the one setting that the core is not sent.
  on_interrupt <- arguments$control$on_interrupt
  arguments$control$on_interrupt <- NULL
  if (is_inside_run()) {
    # The cluster's other workers are busy with the outer run, which also holds its port.
    arguments$control$cluster <- FALSE
    on_interrupt <- "signal" # Ctrl-C is meant for the outer run too.
  }
  suspendInterrupts({
    outer <- Sys.getenv("KERASFLEET_INSIDE_RUN", NA)
    on.exit(mark_inside_run(outer))
    mark_inside_run(cluster_identity())
    arguments <- with_fleet_arguments(arguments)
    began <- elapsed()
    state$run <- core()$Run(job, object, arguments)
    on.exit(suspendInterrupts(stop_if_unfinished(state)), add = TRUE, after = FALSE)
    run_to_end(state, display)
    outcome <- state$outcome
    if (!is.null(outcome$signal)) {
      done <- sprintf("%d steps", outcome$steps %||% 0L)
      quit_after_signal(outcome$signal, done, outcome$error$message)
    }
  })
  if (outcome$status == "preempted") {
    # Only a run inside another gets here. The outer run has seen the signal, and will end R.
    rlang::interrupt()
  }
  if (!is.null(state$error)) {
    note_lost_machine(state$error, arguments$control$launcher)
    rlang::cnd_signal(state$error)
  }
  if (outcome$status == "interrupted") {
    pass_on_interrupt(job, outcome, on_interrupt, arguments$verbose)
  }
  if (is.null(arguments$fleet)) {
    note_cold_start(began, outcome$starting %||% 0)
  }
  list(report = state$report, value = outcome$value)
}

run_to_end <- function(state, display) {
  answer_requests(state, display)
  for (supplier in state$suppliers) {
    supplier$close()
  }
  state$outcome <- state$run$outcome()
  error <- state$outcome$error
  if (!is.null(error)) {
    state$error <- state$error %||%
      if (is.null(error$key)) core_error(error, state$call) else state$draw_errors[[error$key]]
  }
  state$report <- state$keep(new_report(state$outcome), state$outcome$value)
  the$report <- state$report # For fit_report() with no argument.
  display(list(what = "done"))
}

# R can leave the loop early, as when the user's tryCatch() catches one of our warnings. The
# run is then ended as after Ctrl-C, so that its work is kept and its processes are ended.
stop_if_unfinished <- function(state) {
  if (is.null(state$outcome)) {
    state$run$stop("interrupted")
    run_to_end(state, display = do_nothing)
  }
}

# Asks the core for its next request and carries it out, until the run is done. Each kind of
# request is a class in inst/python/kerasfleet/r_protocol/requests.py, which lists its fields.
answer_requests <- function(state, display) {
  advance <- state$run$advance
  drawn <- NULL
  repeat {
    request <- advance(as.list(drawn$batches), drawn$failure)
    drawn <- NULL
    switch(
      request$what,
      done = break,
      # Make batches, which go to the core with the next advance().
      draw = drawn <- draw_batches(state, request),
      # Run the user's code that the core has ready, such as a callback.
      call = interruptibly(state, state$run$call()),
      # Start the loaders, if there are any.
      open = interruptibly(state, suspendInterrupts(open_suppliers(state))),
      # The core is waiting, and gives R the chance to notice Ctrl-C.
      wait = interruptibly(state, NULL),
      print = cat(request$text, file = if (request$stream == "stdout") stdout() else stderr()),
      message = ,
      warning = signal_notice(request),
      # Show the end of a step, of an epoch, or of an evaluation or a prediction.
      progress = ,
      epoch = ,
      pass = display(request),
      cli::cli_abort(
        "The Python core made a request of the unknown kind {.val {request$what}}.",
        class = error_class("internal"),
        call = state$call,
        .internal = TRUE
      )
    )
  }
}

# Evaluates `code` with interrupts allowed. An interrupt or an error does not leave the loop:
# the core is told to stop, and drive() raises it once the work is safe. With `on_error`, an
# error goes to that function instead.
interruptibly <- function(state, code, on_error = NULL) {
  tryCatch(
    withCallingHandlers(
      allowInterrupts({
        # A sleep of any length makes R act on an interrupt that came while they were suspended.
        Sys.sleep(seconds_to_serve(state))
        code
      }),
      # The core is told before the code's on.exit() handlers run. Otherwise it would take the
      # interrupt for one that was swallowed, and send another, which would break them off.
      interrupt = function(condition) suspendInterrupts(state$run$stop("interrupted"))
    ),
    interrupt = do_nothing,
    error = function(condition) {
      if (state$run$is_interrupted()) {
        return(NULL)
      }
      if (!is.null(on_error)) {
        return(on_error(condition))
      }
      state$error <- state$error %||% condition
      state$run$stop("failed", cli::ansi_strip(conditionMessage(condition)))
    }
  )
}

# RStudio's Viewer gets its pages from R's help server, which only answers while R is idle or
# in a sleep that has time left. So a run with a live plot sleeps for a fiftieth of its time.
seconds_to_serve <- function(state) {
  if (is.null(state$served_at) || (busy <- elapsed() - state$served_at) < 0.1) {
    return(0)
  }
  state$served_at <- elapsed()
  min(busy / 50, 0.25)
}

# Returns the `batches` that a source has made, however the drawing has ended. After an error it
# also returns a `failure`, which the core raises once it needs the batch that failed.
draw_batches <- function(state, request) {
  drawn <- new.env(parent = emptyenv())
  drawn$batches <- list()
  # A source that is not among the run's own is the generator of a generator_dataset().
  draw <- state$suppliers[[request$source]]$draw %||%
    function(request) drawn_as_core(the$generators[[request$source]]())
  interruptibly(state, draw_into(drawn, draw, request), on_error = function(condition) {
    number <- request$number + length(drawn$batches)
    error <- generator_error(request$name, number, condition, call = state$call)
    state$draw_errors <- c(state$draw_errors, list(error))
    text <- cli::ansi_strip(conditionMessage(error))
    drawn$failure <- list(key = length(state$draw_errors), message = text)
  })
  drawn
}

open_suppliers <- function(state) {
  for (supplier in state$suppliers) {
    supplier$open()
  }
}

pass_on_interrupt <- function(job, outcome, on_interrupt, verbose) {
  if (verbose > 0 || on_interrupt == "signal") {
    kept <- switch(
      job,
      fit = "The model keeps its training, and the history is in {.code fit_report()$history}.",
      together = "The finished members are in {.code fit_report()$members}.",
      "See {.fn fit_report}."
    )
    cli::cli_inform(
      paste("Interrupted after {outcome$steps %||% 0} step{?s}.", kept),
      class = c("kerasfleet_message_interrupted", "kerasfleet_message")
    )
  }
  if (on_interrupt == "signal") {
    rlang::interrupt()
  }
}

# After SIGTERM, SIGUSR1 or SIGHUP, R exits, so that no later line of the script uses a half-trained
# model as if it were finished. The status is the one that a shell gives for that signal.
quit_after_signal <- function(signal, done, problem = NULL) {
  cat(sprintf("Ended by signal %d after %s.", signal, done), problem, "\n", file = stderr())
  quit(save = "no", status = 128L + signal, runLast = FALSE)
}
