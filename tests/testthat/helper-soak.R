# A soak run is one fit, started again and again until it completes, while this process
# strikes it with faults. The two sides talk through files in the run's folder.

soak_faults <- function(seed) {
  pick <- function(choices) choices[[sample.int(length(choices), 1)]]
  faults <- list()
  withr::with_seed(seed, {
    size <- pick(c(1, 1, 2))
    for (i in seq_len(pick(c(2, 3, 3)))) {
      kinds <- vapply(faults, `[[`, "", "kind")
      restarts <- any(utils::tail(kinds, 1) %in% c("crash", "stall"))
      in_code <- c("training", "validation", "callback")
      moment <- pick(c(in_code, "checkpoint", if (restarts) rep(c("restart", "replay"), 4)))
      # A second stall would be met with fewer devices, which draw other dropout masks.
      kind <- pick(c(
        c("crash", "crash", "crash", "interrupt", "interrupt", "terminate", "kill"),
        if (!"stall" %in% kinds) "stall",
        if (moment %in% in_code) "error"
      ))
      faults[[i]] <- list(
        moment = moment,
        kind = kind,
        rank = if (moment == "checkpoint") 1 else pick(seq_len(size)),
        pass = if (moment == "training") pick(0:30) else pick(0:1),
        delay = stats::runif(1) * switch(moment, restart = 2, replay = 0.3, 0.02)
      )
    }
  })
  # For each epoch, the step that has a bad batch, or 0 for none.
  bad_steps <- withr::with_seed(seed, sample(0:21, 7, replace = TRUE) * stats::rbinom(7, 1, 0.5))
  # Some single workers have a launcher. Their crashes are then mostly those of its link.
  is_far <- size == 1 && seed %% 5 == 2
  for (i in seq_len(length(faults) * is_far)) {
    faults[[i]]$moment <- sub("replay", "restart", faults[[i]]$moment)
    if (i == 1 || faults[[i]]$kind == "crash") {
      faults[[i]]$kind <- c("cut", "freeze", "crash")[[(seed + i) %% (2 + (i > 1)) + 1]]
    }
  }
  list(size = size, faults = faults, bad_steps = bad_steps, is_far = is_far)
}

# The fit's side ------------------------------------------------------------------------------

# If a fault is waiting for this moment, says that it has come, and stays until it is let go.
soak_reach <- function(moment) {
  path <- paste("awaited", moment, fleet_rank())
  if (!file.exists(path)) {
    return(invisible())
  }
  fault <- readRDS(path)
  if (fault$pass > 0) {
    return(saveRDS(utils::modifyList(fault, list(pass = fault$pass - 1)), path))
  }
  file.rename(path, "reached")
  wait_until(\() !file.exists("reached"))
  if (fault$kind == "error") stop("A fault of the soak.")
}

soak_batch <- function() list(matrix(stats::rnorm(8000), 2000), matrix(stats::rnorm(2000)))

soak_validation <- function() {
  batch_source(n = 2 * fleet_size(), function(i, epoch) {
    soak_reach("validation")
    soak_batch()
  })
}

# Each epoch has the same 20 good steps in every run, and one more that is to be left out. That
# comes last, unless the file "bad steps" gives it another place.
soak_training <- function() {
  places <- readRDS("bad steps")
  size <- fleet_size()
  batch_source(n = 21 * size, function(i, epoch) {
    soak_reach("training")
    bad <- if (isTRUE(places[epoch] > 0)) places[[epoch]] else 21
    step <- (i - 1) %/% size + 1
    batch <- withr::with_seed(1000 * epoch + i - size * (step > bad), soak_batch())
    if (i == bad * size) {
      batch[[2]][[7]] <- Inf
    }
    batch
  })
}

soak_fit <- function(fixtures) {
  fragile_model()
  held_sync <- reticulate::import_from_path("held_sync", fixtures)
  held_sync$hold_when_awaited(paste("awaited checkpoint", fleet_rank()))
  control <- fleet_control(
    on_interrupt = "return",
    step_timeout = 8,
    startup_timeout = 45,
    on_nan = "skip",
    worker_timeout = if (file.exists("launcher")) 6 else 60,
    launcher = if (file.exists("launcher")) readLines("launcher")
  )
  repeat {
    model <- fragile_model()
    before <- traces_of_fits()
    outcome <- outcome_of(
      model,
      soak_training(),
      validation_data = soak_validation(),
      epochs = 7,
      callbacks = list(
        keras3::callback_reduce_lr_on_plateau(factor = 0.5, patience = 2, min_delta = 9),
        keras3::callback_lambda(on_epoch_end = function(epoch, logs) {
          leave_garbage()
          soak_reach("callback")
        })
      ),
      devices = 2 / fleet_size(),
      seed = 1,
      checkpoint = "checkpoints",
      verbose = 0,
      control = control
    )
    if (grepl("was lost|did not arrive", outcome$said)) {
      quit(status = 1)
    }
    unexpected <- !is.null(outcome$class) && !grepl("A fault of the soak", outcome$said)
    if (unexpected || !identical(traces_of_fits(), before)) {
      writeLines(c(outcome$said, deparse1(traces_of_fits())), "unexpected")
      quit(status = 1)
    }
    if (outcome$report$status == "completed") {
      return(outcome$state)
    }
  }
}

# The striking side ---------------------------------------------------------------------------

# Returns each worker's result, and the faults that struck before the fit was complete.
soak_run <- function(size, faults = list(), bad_steps = NULL, is_far = FALSE) {
  run <- new.env()
  run$frame <- environment()
  run$folder <- withr::local_tempdir()
  saveRDS(bad_steps, file.path(run$folder, "bad steps"))
  if (is_far) {
    writeLines(slow_link(), file.path(run$folder, "launcher"))
  }
  run$size <- size
  run$starts_left <- 1 + length(faults)
  soak_await(run, faults[1])
  struck <- 0
  for (i in seq_along(faults)) {
    if (!soak_wait(run, soak_moment(run, faults[[i]]))) {
      break
    }
    soak_strike(run, faults[[i]], then = \() soak_await(run, faults[i + 1]))
    struck <- i
  }
  soak_wait(run, \() FALSE)
  list(
    results = lapply(file.path(run$folder, paste0("result", seq_len(size))), readRDS),
    faults = faults[seq_len(struck)],
    left = grep("zip$", dir(file.path(run$folder, "checkpoints")), invert = TRUE, value = TRUE)
  )
}

soak_await <- function(run, faults) {
  for (fault in Filter(Negate(is.null), faults)) {
    draft <- file.path(run$folder, "draft")
    if (fault$moment == "checkpoint") {
      cat(fault$pass, file = draft)
    } else {
      saveRDS(fault, draft)
    }
    file.rename(draft, file.path(run$folder, paste("awaited", fault$moment, fault$rank)))
  }
}

soak_trainer <- function(run, fault) {
  tryCatch(trainer_of(run$workers[[fault$rank]]$pid), error = function(error) NULL)
}

# A function that says whether the fault's moment has come.
soak_moment <- function(run, fault) {
  if (!fault$moment %in% c("restart", "replay")) {
    return(\() file.exists(file.path(run$folder, "reached")))
  }
  function() {
    trainer <- soak_trainer(run, fault)
    if (is.null(trainer) || ps::ps_pid(trainer) %in% run$trainers) {
      return(FALSE)
    }
    maps <- sprintf("/proc/%d/maps", ps::ps_pid(trainer))
    has_batches <- function() any(grepl("/dev/shm", suppressWarnings(readLines(maps))))
    fault$moment == "restart" || tryCatch(has_batches(), error = function(error) FALSE)
  }
}

# Keeps the fit going until `ready()`. Returns FALSE if it is complete first.
soak_wait <- function(run, ready) {
  alive <- function() vapply(run$workers, \(worker) worker$process$is_alive(), TRUE)
  logs <- function() paste(vapply(run$workers, \(worker) worker$output(), ""), collapse = "\n")
  repeat {
    wait_until(\() !any(alive()) || ready(), 240, logs())
    if (any(alive())) {
      return(TRUE)
    }
    wait_until(\() all(vapply(run$children, has_ended, TRUE)), 10)
    if (file.exists(unexpected <- file.path(run$folder, "unexpected"))) {
      stop(paste(c(readLines(unexpected), logs()), collapse = "\n"))
    }
    statuses <- unlist(lapply(run$workers, \(worker) worker$process$get_exit_status()))
    if (length(statuses) && all(statuses == 0)) {
      return(FALSE)
    }
    if ((run$starts_left <- run$starts_left - 1) < 0) {
      stop("The fit ended more often than it was struck:\n", logs())
    }
    unlink(file.path(run$folder, "reached"))
    fixtures <- normalizePath(testthat::test_path("fixtures"))
    run$workers <- start_cluster(
      result <- soak_fit(!!fixtures), # nolint: object_usage_linter. The worker saves it.
      size = run$size,
      folder = run$folder,
      frame = run$frame
    )
  }
}

soak_strike <- function(run, fault, then) {
  let_go <- function() unlink(file.path(run$folder, "reached"))
  then()
  # Batches flow on, so that the fault finds the fit at any line. The other moments are held.
  if (fault$moment %in% c("training", "validation")) {
    let_go()
  }
  Sys.sleep(fault$delay)
  for (worker in run$workers) {
    run$children <- c(run$children, tryCatch(children_of(worker$pid), error = \(error) NULL))
  }
  run$trainers <- vapply(run$children, ps::ps_pid, 0L)
  session <- run$workers[[fault$rank]]$process
  trainer <- soak_trainer(run, fault)
  launcher <- tryCatch(launcher_of(session$get_pid()), error = function(error) NULL)
  switch(
    fault$kind,
    cut = if (!is.null(launcher)) ps::ps_kill(launcher),
    freeze = if (!is.null(launcher)) ps::ps_suspend(launcher),
    crash = if (!is.null(trainer)) ps::ps_kill(trainer),
    stall = if (!is.null(trainer)) ps::ps_suspend(trainer),
    interrupt = session$interrupt(),
    terminate = session$signal(ps::signals()$SIGTERM),
    kill = session$signal(ps::signals()$SIGKILL)
  )
  if (!fault$moment %in% c("training", "validation")) {
    let_go()
  }
}
