only_on("tensorflow")

# The loaders by themselves, without TensorFlow.

test_that("a change reaches the loaders, wherever the variable is nested", {
  skip_if_not_installed("R6")
  listed <- list(env = rlang::env(emptyenv(), value = 1))
  outer <- rlang::env(emptyenv(), inner = rlang::env(emptyenv(), value = 1), extra = 1)
  alias <- outer$inner
  child <- rlang::env(rlang::env(globalenv(), value = 1))
  tagged <- structure(0, state = rlang::env(emptyenv(), value = 1))
  counter <- local({
    value <- 1
    structure(list(get = function() value, set = function(new) value <<- new), class = "counter")
  })
  offset <- 1
  object <- R6::R6Class(
    public = list(set = function(new) private$value <- new),
    private = list(value = 1),
    active = list(total = function() private$value + offset)
  )$new()
  record <- methods::setRefClass("Record", fields = list(value = "numeric"), where = environment())
  record <- record$new(value = 1)
  formula <- ~ I(column * offset)
  steps <- stats::ecdf(1:4)
  fn <- function(i, epoch) {
    stopifnot(identical(alias, outer$inner))
    list(c(
      listed$env$value,
      outer$inner$value,
      length(outer),
      get("value", child),
      attr(tagged, "state")$value,
      counter$get(),
      object$clone()$total,
      record$value,
      stats::model.frame(formula, list(column = 1))[[1]],
      stats::quantile(steps, 0.5)
    ))
  }
  in_session <- local_loaders(fn, workers = 0)
  in_loaders <- local_loaders(fn)
  changes <- rlang::exprs(
    NULL,
    listed$env$value <- 2,
    alias$value <- 3,
    rm("extra", envir = outer),
    outer$inner <- alias <- rlang::env(emptyenv(), value = 4),
    assign("value", 5, parent.env(child)),
    assign("value", 6, attr(tagged, "state")),
    counter$set(7),
    object$set(8),
    record$value <- 9,
    offset <- 10
  )
  last <- NULL
  for (change in changes) {
    eval(change)
    expected <- in_session()
    expect_false(identical(expected, last))
    expect_identical(in_loaders(), expected, label = deparse1(change))
    last <- expected
  }
})

test_that("large data is not sent again when a field beside it changes", {
  state <- new.env()
  state$large <- stats::runif(2e5)
  sent <- NULL
  send <- ask_child
  local_mocked_bindings(ask_child = function(loader, message) {
    sent <<- c(sent, length(message))
    send(loader, message)
  })
  draw <- local_loaders(\(i, epoch) list(state$large[[i]] * state$scale), workers = 1)
  for (epoch in 1:3) {
    state$scale <- epoch
    expect_equal(c(draw(epoch)[[1]][[1]]), state$large[[1]] * epoch)
  }
  expect_equal(sum(sent > object.size(state$large)), 1)
})

test_that("a large batch that no slot takes arrives whole", {
  fn <- function(i, epoch) replicate(50, stats::runif(5000), simplify = FALSE)
  expect_identical(local_loaders(fn, n = 5)(), local_loaders(fn, n = 5, workers = 0)())
})

test_that("a signal makes no loader write into the working directory, which `fn` sees", {
  withr::local_dir(withr::local_tempdir())
  writeLines("7", ".RData")
  fn <- function(i, epoch) list(as.numeric(readLines(".RData")))
  expected <- local_loaders(fn, workers = 0)()
  draw <- local_loaders(fn, workers = 1)
  expect_identical(draw(), expected)
  for (signal in c("SIGUSR1", "SIGUSR2", "SIGTERM")) {
    loaders <- children_of()
    wait_until(function() {
      try(signal_all(loaders, signal), silent = TRUE)
      all(vapply(loaders, has_ended, TRUE))
    })
    expect_message(batches <- draw(), class = "kerasfleet_message_worker")
    expect_identical(batches, expected)
  }
  expect_equal(dir(all.files = TRUE, no.. = TRUE), ".RData")

  withr::local_dir(withr::local_tempdir())
  writeLines("8", ".RData")
  expect_identical(draw(), local_loaders(fn, workers = 0)())
})

test_that("a signal during start-up leaves no file in the working directory", {
  skip_on_cran()
  skip_on_os("windows")
  folder <- withr::local_tempdir()
  withr::local_dir(withr::local_tempdir())
  for (delay in seq(0, 0.4, by = 0.05)) {
    process <- start_r("kept <- 1; Sys.sleep(60)", character(), folder)
    Sys.sleep(delay)
    process$signal(tools::SIGUSR1)
    process$wait(1000) # R may ignore the signal, or deadlock in its handler.
    end_r(process)
  }
  expect_length(dir(all.files = TRUE, no.. = TRUE), 0)
})

test_in_full("a frozen loader is replaced, but not for ever", {
  local_mocked_bindings(seconds_until_frozen = 0.5)
  mark <- withr::local_tempfile()
  fn <- function(i, epoch) {
    if (i == 2 && (epoch == 2 || !file.exists(mark))) {
      file.create(mark)
      tools::pskill(Sys.getpid(), tools::SIGSTOP)
    }
    random_batch(i, epoch)
  }
  local({
    draw <- local_loaders(fn, n = 4)
    expect_message(batches <- draw(), "was frozen", class = "kerasfleet_message_worker")
    expect_identical(batches, local_loaders(random_batch, n = 4, workers = 0)())
    expect_error(suppressMessages(draw(2)), "3 loaders.*frozen", class = "kerasfleet_error_loader")
  })
  expect_length(children_of(), 0)
})

test_that("a loader that freezes as it starts is replaced", {
  local_mocked_bindings(seconds_until_frozen = 0.5)
  draw <- local_loaders(random_batch, workers = 1)
  signal_all(children_of()[1], "SIGSTOP")
  expect_message(batches <- draw(), "was frozen")
  expect_identical(batches, local_loaders(random_batch, workers = 0)())
})

test_that("a loader that hangs in R's handler of SIGUSR1 is replaced", {
  skip_on_os(c("mac", "solaris"))
  local_mocked_bindings(seconds_until_frozen = 0.5)
  mark <- withr::local_tempfile()
  draw <- local_loaders(workers = 1, function(i, epoch) {
    if (!file.exists(mark)) {
      file.create(mark)
      rlang::env_poke(globalenv(), "sys.save.image", function(...) Sys.sleep(600))
      tools::pskill(Sys.getpid(), tools::SIGUSR1)
    }
    list(i)
  })
  expect_message(draw(), "was frozen")
})

test_that("a loader that computes or waits is left to work", {
  local_mocked_bindings(seconds_until_frozen = 0.5)
  draw <- local_loaders(function(i, epoch) {
    end <- Sys.time() + 2
    while (Sys.time() < end) {
      if (i == 1) Sys.sleep(2)
    }
    list(i)
  })
  expect_no_message(draw())
})

test_in_full("a job that is suspended and continued as a whole loses no loader", {
  script <- start_script(packages = "kerasfleet", {
    testthat::local_mocked_bindings(seconds_until_frozen = 2.5, .package = "kerasfleet")
    draw <- local_loaders(workers = 1, frame = globalenv(), function(i, epoch) {
      message("in batch ", i)
      file.create("busy")
      wait_until(function() file.exists("continued"))
      list(i)
    })
    draw()
  })
  wait_until(function() file.exists(file.path(script$folder, "busy")))
  session <- list(ps::ps_handle(script$pid))
  loaders <- children_of(script$pid)
  # The session sees its loader stopped both before and after its own pause.
  signal_all(loaders, "SIGSTOP")
  Sys.sleep(0.3)
  signal_all(session, "SIGSTOP")
  Sys.sleep(3)
  signal_all(session, "SIGCONT")
  Sys.sleep(0.1)
  signal_all(loaders, "SIGCONT")
  file.create(file.path(script$folder, "continued"))
  expect_script_succeeds(script)
  expect_no_match(script$output(), "Replacing")
})

test_that("a full temporary folder is named as the cause", {
  expect_true(has_room(tempdir()))
  expect_false(has_room(tempfile()))
  dying <- local_loaders(\(i, epoch) quit(status = 1), workers = 1)
  failing <- local_loaders(\(i, epoch) stop("cannot write"), workers = 1)
  local_mocked_bindings(has_room = function(folder) FALSE)
  expect_full <- function(code) {
    expect_error(code, "is full.*TMPDIR", class = "kerasfleet_error_temporary_folder")
  }
  expect_full(local_loaders(random_batch))
  expect_full(dying())
  expect_match(conditionMessage(expect_full(failing())$parent), "cannot write")
})

test_in_full("forks of a loader or of the session leave the loaders working", {
  script <- start_script(packages = "kerasfleet", {
    fork <- function() {
      # A collection in the fork runs the finalizers of what it has inherited.
      stopifnot(lengths(parallel::mclapply(1:2, function(i) gc(), mc.cores = 2)) > 1)
      cluster <- parallel::makeForkCluster(1)
      parallel::clusterEvalQ(cluster, gc())
      cluster
    }
    draw <- local_loaders(workers = 1, frame = globalenv(), function(i, epoch) {
      withr::with_preserve_seed(parallel::stopCluster(fork()))
      random_batch(i, epoch)
    })
    expected <- local_loaders(random_batch, workers = 0, frame = globalenv())()
    stopifnot(identical(draw(), expected))
    cluster <- fork()
    stopifnot(identical(draw(), expected))
    parallel::stopCluster(cluster)
    stopifnot(identical(draw(), expected))
  })
  expect_script_succeeds(script)
  expect_no_match(script$output(), "Replacing")
})

test_in_full("quick batches are ordered many at a time, and a fault is one batch's alone", {
  orders <- 0
  send <- send_order
  local_mocked_bindings(send_order = function(...) {
    orders <<- orders + 1
    send(...)
  })
  fn <- function(i, epoch) {
    if (i == 333 && epoch == 2) {
      stop("bad batch")
    }
    if (i == 333 && epoch == 3) {
      tools::pskill(Sys.getpid(), tools::SIGKILL)
    }
    list(stats::runif(2), i)
  }
  source <- batch_source(fn, 400, workers = 2)
  expect_identical(local_loaders(fn, n = 400)(), local_loaders(fn, n = 400, workers = 0)())
  expect_lt(orders, 200)
  for (epoch in 2:3) {
    supplier <- new_supplier(source, fleet_control(), NULL)
    supplier$open()
    request <- list(name = "training", seed = 1, epoch = epoch, stride = 1L, last = 400)
    drawn <- 0
    expect_error(
      suppressMessages(
        for (i in 1:400) {
          drawn <- supplier$draw(c(request, index = i))[[2]]
        }
      ),
      c("bad batch", "3 loaders died")[[epoch - 1]]
    )
    supplier$close()
    expect_equal(c(drawn), 332)
  }
})
