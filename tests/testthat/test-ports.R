sample_on("jax")

test_that("a cluster of several machines is refused before anything listens", {
  use_keras()
  port <- local_ports(1)
  config <- '{"cluster": {"worker": ["localhost:%d", "other.invalid:1"]}, "task": %s}'
  withr::local_envvar(TF_CONFIG = sprintf(config, port, '{"type": "worker", "index": 0}'))
  attempt <- function(variable, trusted) {
    withr::local_envvar(KERASFLEET_TRUSTED_NETWORK = variable)
    control <- fleet_control(startup_timeout = 60, trusted_network = trusted)
    expect_error(
      fit_distributed(small_model(), numbers(8, 4), numbers(8, 1), control = control),
      "needs a trusted network.*Whoever reaches one can.*trusted_network = TRUE",
      class = "kerasfleet_error_argument"
    )
  }
  attempt(NA, NULL)
  attempt("false", NULL)
  attempt("true", FALSE)
  expect_null(trainer_of())
  expect_error(fleet_control(trusted_network = "yes"), class = "kerasfleet_error_argument")
})

test_that("a cluster of one machine needs the network trusted, and on JAX keeps to loopback", {
  # The workers name the machine, and not loopback.
  workers <- start_cluster(hosts = rep(Sys.info()[["nodename"]], 2), trusted = "", {
    look <- function(epoch, logs) {
      for (process in c(list(ps::ps_handle()), children_of())) {
        sockets <- ps::ps_connections(process)
        result$open <<- c(result$open, sockets$laddr[sockets$state %in% "CONN_LISTEN"])
      }
    }
    attempt <- function(...) {
      callback <- callback_lambda(on_epoch_end = look)
      outcome_of(small_model(), noisy_source(), callbacks = callback, ...)[c("class", "said")]
    }
    result$unasked <- attempt()
    result$asked <- attempt(control = fleet_control(trusted_network = TRUE))
  })
  for (result in results_of(workers)) {
    expect_null(result$asked$class)
    if (on_jax()) {
      expect_match(result$unasked$said, "this machine's other users.*change the gradients")
      expect_match(result$open, "127[.]0[.]0[.]1$")
    } else {
      expect_match(result$unasked$said, "even if all workers are on this one.*run any code as you")
    }
  }
})

test_that("a loader's slot is private from its creation, whatever the umask", {
  skip_on_cran()
  skip_on_os(c("windows", "mac"))
  umask <- Sys.umask("000")
  withr::defer(Sys.umask(umask))
  slot <- new_slot()
  withr::defer(close(slot))
  descriptor <- file.path("/proc/self/fd", processx::conn_get_fileno(slot))
  expect_equal(format(file.mode(descriptor)), "600")
  expect_false(dir.exists(dirname(Sys.readlink(descriptor))))
  expect_equal(format(Sys.umask()), "0")
})
