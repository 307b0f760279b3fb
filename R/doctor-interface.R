#' Check that this machine can run a distributed fit
#'
#' Prints the versions, the devices, the shared memory and whether this session
#' holds GPU memory. Then it tries each all-reduce method, a short fit, and a
#' softmax classifier with a seed. It checks the backend that Keras would use:
#' call [keras3::use_backend()] first for the other.
#'
#' Whatever needs Python runs in a disposable process, so a Python that is
#' missing, hangs or crashes is a finding, and does this session no harm.
#'
#' @section Cost of starting a trainer:
#' Each trial fit starts a trainer, which takes about 3 seconds on TensorFlow
#' and 1 on JAX. There are three such fits, or five with several GPUs,
#' and the disposable process imports the backend too. Your own calls can avoid
#' this cost with `fleet_control(isolation = "session")`. The doctor always uses
#' a process, since that is what it checks.
#'
#' @param devices The devices to try. `NULL` is every GPU, or two CPU replicas.
#' @param timeout The seconds that each check may take. The first may have to
#'   download Python and the backend.
#' @param launcher As in [fleet_control()]. The doctor then checks the command and the far
#'   Python, reports that machine's devices and the link's delay and bandwidth, and makes
#'   its trials there. A set-up, and a wait in a scheduler's queue, count towards the
#'   `timeout`.
#' @returns Invisibly, a data frame with a row for each `check`: its `verdict`
#'   (`"ok"`, `"warning"`, `"failed"` or `"skipped"`), the `detail`, and a `fix`
#'   where one is needed.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' findings <- fleet_doctor()
#' any(findings$verdict == "failed")
#' @export
fleet_doctor <- function(devices = NULL, timeout = 300, launcher = NULL) {
  as_devices(devices)
  as_launcher(launcher)
  timeout <- as_seconds(timeout)
  findings <- NULL
  note <- function(check, found, probe = NULL) {
    if (found$verdict == "failed" && !nzchar(found$fix)) {
      has_gpus <- "ok" %in% findings$verdict[findings$check == "Devices"]
      found$fix <- if (!probe$vital && !has_gpus) report_fix else probe$fix
    }
    row <- data.frame(check = check, found)
    show_finding(row)
    findings <<- rbind(findings, row)
  }

  note("R", finding("ok", r_versions()))
  if (is.null(launcher)) {
    note("Shared memory", check_shared_memory())
    note("Session's GPU memory", check_session_memory())
  }
  probes <- doctor_probes(has_launcher = !is.null(launcher))
  while (length(probes)) {
    probes <- run_probes(probes, devices, timeout, note, launcher)
  }
  invisible(findings)
}

finding <- function(verdict, detail, fix = "") {
  list(verdict = verdict, detail = detail, fix = fix)
}

show_finding <- function(row) {
  colour <- switch(
    row$verdict,
    ok = cli::col_green,
    warning = cli::col_yellow,
    failed = cli::col_red,
    cli::col_grey
  )
  cat(colour(format(row$verdict, width = 8)), row$check, ": ", row$detail, "\n", sep = "")
  if (nzchar(row$fix)) {
    cat(strwrap(paste("Fix:", row$fix), indent = 8, exdent = 8), sep = "\n")
  }
  utils::flush.console()
}

r_versions <- function() {
  packages <- c("kerasfleet", "keras3", "reticulate")
  versions <- vapply(packages, function(name) format(utils::packageVersion(name)), "")
  toString(paste(c("R", packages), c(format(getRversion()), versions)))
}

check_shared_memory <- function(free = free_shared_memory()) {
  if (is.na(free)) {
    return(finding("ok", "there is no /dev/shm, so batches pass through temporary files"))
  }
  detail <- sprintf("%.0f MB free", free / 2^20)
  if (free >= 2^29) {
    return(finding("ok", detail))
  }
  finding("warning", detail, "NCCL may fail with so little. In Docker, use --shm-size=2g.")
}

check_session_memory <- function() {
  if (!nzchar(Sys.which("nvidia-smi"))) {
    return(finding("ok", "none, since there is no NVIDIA driver"))
  }
  query <- c("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
  answer <- processx::run("nvidia-smi", query, error_on_status = FALSE, timeout = 10)
  if (!identical(answer$status, 0L)) {
    fix <- "Ask an administrator to check the driver."
    return(finding("failed", "nvidia-smi failed or did not answer", fix))
  }
  lines <- strsplit(answer$stdout, "\n")[[1]]
  ours <- lines[startsWith(lines, paste0(Sys.getpid(), ","))]
  held <- suppressWarnings(as.numeric(sub(".*,", "", ours)))
  detail <- sprintf("%.0f MB", sum(held, na.rm = TRUE))
  if (!any(held > 2048, na.rm = TRUE)) {
    return(finding("ok", detail))
  }
  fix <- "A trainer gets only the rest. Restart R, and load kerasfleet before making a model."
  finding("warning", detail, fix)
}

# Runs probes in one process until one fails. Returns those that are still worth running.
run_probes <- function(probes, devices, timeout, note, launcher = NULL) {
  folder <- tempfile("doctor", tempdir(check = TRUE))
  dir.create(folder)
  withr::defer(unlink(folder, recursive = TRUE))
  env <- c(RETICULATE_PYTHON = chosen_python(), TF_CPP_MIN_LOG_LEVEL = "2")
  child <- start_child(serve_probes, folder, env)
  withr::defer(end_child(child, has_launcher = !is.null(launcher)))
  request <- list(devices = devices, launcher = launcher, python = python_wishes("keras3"))
  for (i in seq_along(probes)) {
    found <- await_finding(child, c(request, name = names(probes)[[i]]), timeout)
    note(names(probes)[[i]], found, probes[[i]])
    if (found$verdict == "failed") {
      break
    }
  }
  rest <- probes[-seq_len(i)]
  if (!probes[[i]]$vital) {
    return(rest)
  }
  for (name in names(rest)) {
    note(name, finding("skipped", paste("needs", names(probes)[[i]])))
  }
  list()
}

await_finding <- function(child, request, timeout) {
  answer <- ask_child(child, as_message(request))
  deadline <- elapsed() + timeout
  while (is.null(answer$value) && is_reachable(child) && elapsed() < deadline) {
    poll_children(list(child), 50)
    Sys.sleep(0) # Lets R notice Ctrl-C.
  }
  if (!is.null(answer$value)) {
    return(answer$value)
  }
  ending <- if (is_reachable(child)) {
    paste(c(sprintf("gave no answer in %g s", timeout), last_lines(child, 3)), collapse = "; ")
  } else {
    describe_lost_child(child, 3, "; ")
  }
  finding("failed", paste("the check", ending))
}
