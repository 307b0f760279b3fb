only_on("jax")

# Each map runs in a script, since a process that has used mirai is no longer safe to fork. The
# daemons use no TLS, since conda-forge's build of it crashes in some of its handshakes.

test_that("items run on daemons, outlive a lost one, and leave the others clean", {
  skip_if_not(nzchar(system.file(package = "mirai")))
  expect_script({
    mirai::daemons(url = paste0("ipc://", tempfile()), .compute = "far")
    withr::with_envvar(c(CUDA_VISIBLE_DEVICES = "7"), mirai::launch_local(3, .compute = "far"))
    wait_until(\() mirai::status("far")$connections == 3)
    Sys.setenv(MY_SECRET = "hidden", MY_RATE = "0.5", CUDA_VISIBLE_DEVICES = "1")
    options(contrasts = c("contr.sum", "contr.poly"))
    look <- function() {
      state <- function() {
        children <- ps::ps_children(ps::ps_handle())
        list(Sys.getenv(), search(), ls(globalenv()), length(children), dir(tempdir()))
      }
      environment(state) <- baseenv()
      tasks <- mirai::everywhere(state(), .args = list(state = state), .compute = "far")
      wait_until(\() !mirai::unresolved(tasks))
      lapply(tasks, function(task) replace(task$data, 1, list(names(task$data[[1]]))))
    }
    before <- look()
    work <- function(i) {
      cat("item", i, "\n")
      if (i == 2 && !file.exists("died")) {
        file.create("died")
        tools::pskill(ps::ps_ppid(), tools::SIGKILL)
        Sys.sleep(60)
      }
      Sys.sleep(0.3)
      list(
        names(grep("hidden", Sys.getenv(), value = TRUE)),
        Sys.getenv(c("MY_RATE", "CUDA_VISIBLE_DEVICES"), names = FALSE),
        colnames(stats::model.matrix(~Species, iris)),
        stats::runif(1)
      )
    }
    heard <- hearing(fleet_map(1:6, work, seed = 1, .compute = "far", .logs = "logs"))
    # On a busy machine, the map also says that it waits for the first daemon to answer.
    expect_match(
      heard$said[!startsWith(heard$said, "Waiting for a daemon")],
      "Starting item 2 again, since its process was on a daemon that was lost"
    )
    expect_identical(readLines("logs/item-6.log"), "item 6 ")
    for (result in heard$value) {
      expect_length(result[[1]], 0)
      expect_identical(result[2:3], list(c("0.5", "7"), c("(Intercept)", "Species1", "Species2")))
    }
    here <- fleet_map(1:6, \(i) stats::runif(1), seed = 1)
    expect_identical(lapply(heard$value, `[[`, 4), here)
    expect_identical(look(), before[1:2])

    # Ctrl-C ends the running items, and leaves the daemons ready for the next call.
    session <- Sys.getpid()
    stopping <- function(i) {
      if (i == 2) {
        tools::pskill(session, tools::SIGINT)
      }
      Sys.sleep(100)
    }
    results <- tryCatch(fleet_map(1:4, stopping, .compute = "far"), interrupt = \(cnd) cnd$results)
    expect_s3_class(results[[2]], "kerasfleet_error_unfinished")
    expect_identical(look(), before[1:2])

    options(kerasfleet.daemon_wait = 1)
    mirai::daemons(0, .compute = "far")
    mirai::daemons(url = "tcp://127.0.0.1:0", .compute = "far")
    expect_error(
      fleet_map(1, identity, .compute = "far", .trusted_network = TRUE),
      class = "kerasfleet_error_process"
    )
    expect_error(fleet_map(1, identity, .compute = "far", devices = 2), "cannot be given with")
    expect_error(fleet_map(1, identity, .compute = "near"), "has no daemons")
    mirai::daemons(0, .compute = "far")
  })
})

test_in_full("the item of a frozen daemon runs on another", {
  skip_if_not(nzchar(system.file(package = "mirai")))
  expect_script({
    local_mocked_bindings(seconds_of_silence = 4, .package = "kerasfleet")
    Sys.setenv(KERASFLEET_TRUSTED_NETWORK = "true")
    mirai::daemons(2)
    work <- function(i) {
      if (!file.exists("frozen")) {
        writeLines(format(ps::ps_ppid()), "frozen")
        tools::pskill(ps::ps_ppid(), tools::SIGSTOP)
      }
      i
    }
    heard <- hearing(fleet_map(1, work, .compute = "default"))
    tools::pskill(as.integer(readLines("frozen")), tools::SIGCONT)
    expect_identical(heard$value, list(1))
    expect_match(heard$said, "has fallen silent")
    expect_identical(fleet_map(1:3, sqrt, .compute = "default"), lapply(1:3, sqrt))
    mirai::daemons(0)
  })
})

test_that("only a socket in a private folder is taken as it is", {
  expect_script({
    dir.create("open", mode = "0755")
    Sys.chmod("open", "755")
    for (url in c("tcp://127.0.0.1:0", mirai::local_url(), paste0("ipc://", getwd(), "/open/s"))) {
      mirai::daemons(url = url, .compute = "far")
      refusal <- "trusted network.*`.trusted_network"
      expect_error(fleet_map(1, identity, .compute = "far"), refusal, class = "kerasfleet_error")
      mirai::daemons(0, .compute = "far")
    }
  })
})

test_in_full("a daemon behind a forwarded socket checks its own files for a stored result", {
  sshd <- local_sshd()
  expect_script({
    socket <- tempfile()
    mirai::daemons(url = paste0("ipc://", socket), .compute = "far")
    dir.create(home <- tempfile("far"))
    far <- file.path(home, "s")
    start <- sprintf("setwd('%s'); mirai::daemon('ipc://%s')", home, far)
    variables <- paste0(names(its <- Sys.getenv(c("R_LIBS", "PATH"))), "=", its)
    command <- c(!!sshd$command(), "env", variables, "Rscript", "-e", shQuote(start))
    forwarding <- c("-o", "ExitOnForwardFailure=yes", "-R", paste0(far, ":", socket))
    ssh <- processx::process$new(command[[1]], c(forwarding, command[-1]))
    # The session's folder is gone, so the daemon's own stands for another machine's disk.
    dir.create(gone <- tempfile())
    kept <- file.path(getwd(), "kept")
    setwd(gone)
    unlink(gone, recursive = TRUE)
    run <- function() {
      work <- \(i) list(readLines(sprintf("fold%d", i)), Sys.time())
      suppressMessages(fleet_map(1, work, .compute = "far", checkpoint = kept))[[1]]
    }
    writeLines("1", file.path(home, "fold1"))
    first <- run()
    expect_identical(run(), first)
    writeLines("2", file.path(home, "fold1"))
    expect_identical(c(first[[1]], run()[[1]]), c("1", "2"))
    expect_identical(format(file.mode(far)), "600")
    mirai::daemons(0, .compute = "far")
    ssh$wait(10000)
  })
})
