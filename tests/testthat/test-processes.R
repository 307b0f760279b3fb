local_shell <- function(code, frame = parent.frame()) {
  skip_on_cran()
  skip_on_os("windows")
  process <- processx::process$new("sh", c("-c", code), stdout = "|")
  withr::defer(process$kill(), frame)
  expect_equal(process$poll_io(30000)[["output"]], "ready")
  process
}

# Runs `act(found)` between the first search for a tree's processes and their signal.
local_after_search <- function(act, frame = parent.frame()) {
  search <- ps::ps_find_tree
  local_mocked_bindings(.package = "ps", .env = frame, ps_find_tree = function(marker) {
    found <- search(marker)
    act(found)
    act <<- identity
    found
  })
}

test_that("a process is ended even if its environment does not show whose it is", {
  process <- local_shell("exec env -i /bin/sh -c 'echo ready; exec /bin/sleep 60'")
  end_r(process)
  expect_false(process$is_alive())
})

test_that("a descendant that ends by itself at the last moment is no error", {
  process <- local_shell("(sleep 60 & sleep 60 & echo ready; wait) & wait")
  descendants <- children_of(process$get_pid())
  local_after_search(function(found) {
    ps::ps_kill(descendants[[3]])
    wait_until(\() !ps::ps_is_running(descendants[[3]]), 30)
  })
  expect_no_error(end_r(process))
  expect_no_error(wait_until(\() all(vapply(descendants, has_ended, TRUE)), 10))
})

test_that("a descendant that is born at the last moment is ended too", {
  withr::local_dir(withr::local_tempdir())
  process <- local_shell(
    "(echo ready; until [ -e go ]; do sleep 0.02; done; sleep 60 & echo $! >id; mv id born; wait) &
     wait"
  )
  late <- NULL
  local_after_search(function(found) {
    file.create("go")
    wait_until(\() file.exists("born"), 30)
    late <<- ps::ps_handle(as.integer(readLines("born")))
  })
  end_r(process)
  expect_no_error(wait_until(\() has_ended(late), 10))
})
