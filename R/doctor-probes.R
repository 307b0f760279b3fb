# A probe is a check of fleet_doctor() that needs Python, and so runs in a disposable process.
# If a `vital` one fails, the later ones are skipped. Its `fix` is for a failure that brings no
# advice of its own, such as a hang. One that is not vital gives it only where there are GPUs.
doctor_probes <- function(backend = chosen_backend(), has_launcher = !is.null(the$launcher)) {
  probe <- function(run, fix, vital = FALSE) list(run = run, fix = fix, vital = vital)
  probes <- list(
    Python = probe(
      probe_python,
      "Point RETICULATE_PYTHON at a working Python, or unset it to let reticulate provide one.",
      vital = TRUE
    ),
    Backend = probe(
      function(devices) probe_import(backend),
      "Install it again in that Python, or unset RETICULATE_PYTHON to let reticulate provide it.",
      vital = TRUE
    ),
    Keras = probe(
      probe_keras,
      'Install Keras 3.10 or later, and set KERAS_BACKEND to "tensorflow" or "jax".',
      vital = TRUE
    ),
    Launcher = probe(
      probe_launcher,
      "If the command waits in a queue, raise `timeout`, or try again later.",
      vital = TRUE
    ),
    Link = probe(probe_link, "Check the network.", vital = TRUE),
    Devices = probe(probe_devices, "Ask an administrator to check the driver.", vital = TRUE),
    `All-reduce with NCCL` = probe(
      function(devices) probe_all_reduce(devices, character()),
      'If the next check is ok, use `fleet_control(remedies = "no_p2p")`.'
    ),
    `All-reduce with NCCL, no peer-to-peer` = probe(
      function(devices) probe_all_reduce(devices, "no_p2p"),
      'If the next check is ok, use `fleet_control(remedies = "no_nccl")`.'
    ),
    `All-reduce without NCCL` = probe(
      function(devices) probe_all_reduce(devices, "no_nccl"),
      "Use `devices = 1`, and ask an administrator whether IOMMU or ACS is on."
    ),
    `A short fit` = probe(
      probe_fit,
      "Try a remedy that passed above, or `devices = 1`. If that fails too, please report it."
    ),
    `A deterministic softmax fit` = probe(
      probe_deterministic_fit,
      'Leave out the remedy "deterministic", and please report this.'
    )
  )
  if (!has_launcher) {
    probes[c("Launcher", "Link")] <- NULL
  }
  names(probes)[names(probes) == "Backend"] <- backend_title(backend)
  if (backend == "jax") {
    # JAX has only NCCL for GPUs. On CPUs, the last all-reduce is the one that runs.
    names(probes)[names(probes) == "All-reduce without NCCL"] <- "All-reduce"
    probes[["All-reduce with NCCL, no peer-to-peer"]]$fix <- probes[["All-reduce"]]$fix
  }
  probes
}

# The backend that Keras has in this session, or would take: "jax", or else "tensorflow".
chosen_backend <- function() {
  backend <- Sys.getenv("KERAS_BACKEND")
  settings <- file.path(Sys.getenv("KERAS_HOME", "~/.keras"), "keras.json")
  is_jax <- if (nzchar(backend) || !file.exists(settings)) {
    backend == "jax"
  } else {
    any(grepl('"backend" *: *"jax"', readLines(settings, warn = FALSE)))
  }
  if (is_jax) "jax" else "tensorflow"
}

backend_title <- function(backend = chosen_backend()) {
  c(tensorflow = "TensorFlow", jax = "JAX")[[backend]]
}

# Runs in the disposable child, and answers each request with a probe's finding.
serve_probes <- function() {
  is_prepared <- FALSE
  serve_session(open_session_channel(), function(request) {
    if (!is_prepared) {
      follow_python_wishes(request$python)
      loadNamespace("keras3")
      the$launcher <- request$launcher
      the$fleet <- if (!is.null(the$launcher)) new_fleet() # All trials share one launcher.
      is_prepared <<- TRUE
    }
    probe <- doctor_probes()[[request$name]]
    tryCatch(probe$run(request$devices), error = function(cnd) {
      # Only the failure of a trainer says anything about the devices.
      is_in_session <- !probe$vital && !inherits(cnd, "kerasfleet_error_trainer")
      fix <- if (is_in_session) report_fix else ""
      finding("failed", cli::ansi_strip(conditionMessage(cnd)), fix)
    })
  })
}

# If the chosen Python does not run, reticulate goes on to any other that it can find.
probe_python <- function(devices) {
  chosen <- Sys.getenv("RETICULATE_PYTHON")
  is_chosen <- !chosen %in% c("", "managed")
  if (is_chosen && utils::file_test("-f", chosen)) {
    trial <- processx::run(path.expand(chosen), c("-c", "pass"), error_on_status = FALSE)
    if (trial$status != 0) {
      ending <- if (trial$status < 0) "was killed by signal" else "exited with status"
      return(finding("failed", trimws(paste(chosen, ending, abs(trial$status), trial$stderr))))
    }
  }
  config <- reticulate::py_config()
  obeyed <- isTRUE(config$forced %in% c("RETICULATE_PYTHON", "PYTHON_SESSION_INITIALIZED"))
  if (is_chosen && !obeyed) {
    return(finding("failed", paste("reticulate cannot use", chosen, "and took", config$python)))
  }
  check_python(config)
  finding("ok", paste(config$version, "at", config$python))
}

report_fix <- paste(
  "Unless the message names a cause, kerasfleet may not suit this Keras or this backend.",
  "Update kerasfleet. If that does not help, please report this output."
)

probe_import <- function(library) {
  tried <- import_core("kerasfleet.system.importing")$try_import(library)
  if (is.null(tried$problem)) {
    return(finding("ok", tried$version))
  }
  fix <- if (is.null(tried$missing)) {
    "Install a NumPy that this release supports (for TensorFlow 2.22, one below 2.6)"
  } else {
    paste("Install", tried$missing)
  }
  fix <- paste(fix, "in that Python, or unset RETICULATE_PYTHON to let reticulate provide one.")
  finding("failed", tried$problem, fix)
}

probe_keras <- function(devices) {
  if ((imported <- probe_import("keras"))$verdict == "failed") {
    return(imported)
  }
  keras <- reticulate::import("keras")
  version <- numeric_version(sub("^([0-9]+[.][0-9]+).*", "\\1", keras$`__version__`))
  usable <- keras$backend$backend() == chosen_backend() && (version < "3" || version >= "3.10")
  finding(if (usable) "ok" else "failed", paste(keras$`__version__`, "on", keras$backend$backend()))
}

# The far machine and the link's speeds, or the `error`.
far_end <- function() {
  control <- as_control(fleet_control(launcher = the$launcher))
  control$on_interrupt <- NULL
  the$far_end <- the$far_end %||%
    core()$check_link(
      with_fleet_arguments(list())$fleet,
      chosen_backend(),
      control,
      environment_for_core()
    )
  the$far_end
}

probe_launcher <- function(devices) {
  far <- far_end()
  if (!is.null(far$error)) {
    return(finding("failed", far$error$message, paste(far$error$hints, collapse = " ")))
  }
  finding("ok", sprintf("%s %s, in %s on %s", backend_title(), far$version, far$python, far$name))
}

probe_link <- function(devices) {
  far <- far_end()
  megabits <- 8e-6 * c(far$up, far$down)
  text <- "a round trip of %.1f ms; %.0f Mbit/s there, and %.0f Mbit/s back"
  finding("ok", sprintf(text, 1000 * far$delay, megabits[[1]], megabits[[2]]))
}

gpu_count <- function() {
  if (!is.null(the$launcher)) {
    return(far_end()$gpus)
  }
  if (chosen_backend() == "jax") {
    jax <- reticulate::import("jax")
    return(if (jax$default_backend() == "gpu") jax$local_device_count() else 0L)
  }
  length(reticulate::import("tensorflow")$config$list_physical_devices("GPU"))
}

probe_devices <- function(devices) {
  if (gpu_count()) {
    return(structure(finding("ok", paste(gpu_count(), "GPU(s)")), gpus = gpu_count()))
  }
  fix <- "If there are GPUs, check CUDA_VISIBLE_DEVICES and that the backend was built for CUDA."
  finding("warning", paste(backend_title(), "sees no GPU, so replicas run on the CPU"), fix)
}

# Fits a model that has one input, no bias and weights that start at 0. Returns its first
# `weight`, and the `devices` used. If it hangs, the `timeout` of fleet_doctor() ends it.
trial_fit <- function(loss, rate, ..., devices, remedies = character(), classes = NULL) {
  model <- keras3::keras_model_sequential(1) |>
    keras3::layer_dense(
      classes %||% 1,
      activation = if (!is.null(classes)) "softmax",
      use_bias = FALSE,
      kernel_initializer = "zeros"
    )
  keras3::compile(model, optimizer = keras3::optimizer_sgd(rate), loss = loss)
  history <- fit_distributed(
    model,
    ...,
    devices = devices %||% if (!gpu_count()) 2,
    verbose = 0,
    control = fleet_control(
      if (is_windows()) "auto" else "process",
      max_restarts = 0,
      remedies = remedies,
      cluster = FALSE,
      launcher = the$launcher
    )
  )
  list(weight = keras3::get_weights(model)[[1]][[1]], devices = fit_report(history)$devices)
}

probe_all_reduce <- function(devices, remedies) {
  if (gpu_count() < 2 && !"no_nccl" %in% remedies) {
    return(finding("skipped", "needs two GPUs"))
  }
  if (chosen_backend() == "jax") {
    remedies <- setdiff(remedies, "no_nccl")
  }
  # One step of this loss adds the mean of all replicas' rows to the weight.
  trial <- trial_fit("mae", 1, matrix(1:32), rep(1, 32), devices = devices, remedies = remedies)
  compared_with(trial, 16.5)
}

probe_fit <- function(devices) {
  x <- matrix(seq(-1, 1, length.out = 32))
  loss <- function(y, pred) keras3::op_square(y - pred)
  compared_with(trial_fit(loss, 1, \() list(x, 3 * x), steps_per_epoch = 50, devices = devices), 3)
}

# On a GPU, TensorFlow's usual kernels for a cross-entropy refuse op determinism.
probe_deterministic_fit <- function(devices) {
  loss <- "sparse_categorical_crossentropy"
  # Both classes start with a probability of 0.5, so one step adds 1 - 0.5 to the weight of the
  # true class.
  x <- matrix(1, 32)
  trial <- trial_fit(loss, 1, x, 0 * x, devices = devices, remedies = "deterministic", classes = 2)
  compared_with(trial, 0.5)
}

compared_with <- function(trial, expected) {
  weight <- trial$weight
  verdict <- if (isTRUE(abs(weight - expected) < 1e-2)) "ok" else "failed"
  answer <- if (verdict == "ok") "the right answer" else paste(weight, "for", expected)
  finding(verdict, paste(answer, "on", toString(trial$devices)))
}
