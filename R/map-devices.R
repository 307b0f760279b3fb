# Divides devices among the processes of fleet_map(). Returns a share for each process: the
# environment variables, `env`, that hide all other devices from it, and the names by which it
# then knows its own `devices`.
share_devices <- function(devices, each, gpus = visible_gpus(), call = caller_env()) {
  if (!is.list(devices)) {
    count <- devices %||% if (length(gpus)) length(gpus) else each
    devices <- paste0(if (length(gpus)) "GPU:" else "CPU:", seq_len(count) - 1)
  }
  names <- unlist(devices)
  kind <- substr(names[[1]], 1, 3)
  cards <- gpus[as.integer(substring(names, 5)) + 1]
  if (kind == "GPU" && anyNA(cards)) {
    abort_argument(
      c(
        "{.arg devices} asks for {names[is.na(cards)]}, but R sees {length(gpus)} GPU{?s}.",
        i = "{.fn fleet_doctor} lists the devices."
      ),
      call = call
    )
  }
  if (each > length(names)) {
    abort_argument(
      "{.arg devices_each} is {each}, more than the {length(names)} device{?s} in all.",
      call = call
    )
  }
  lapply(seq_len(length(names) %/% each), function(share) {
    own <- cards[(share - 1) * each + seq_len(each)]
    list(
      devices = as.list(paste0(kind, ":", seq_len(each) - 1)),
      env = c(
        CUDA_VISIBLE_DEVICES = if (kind == "GPU") paste(own, collapse = ",") else "",
        JAX_PLATFORMS = if (kind == "CPU") "cpu"
      )
    )
  })
}

# What CUDA_VISIBLE_DEVICES calls each GPU that the backend sees. A short-lived process counts them,
# since a backend opens every card as it starts. That takes seconds, so it needs NVIDIA's driver.
visible_gpus <- function() {
  if (!nzchar(Sys.which("nvidia-smi"))) {
    return(character())
  }
  found <- NULL
  note <- \(name, its, ...) found <<- its
  run_probes(doctor_probes()["Devices"], NULL, seconds_to_start_runner, note)
  if (found$verdict == "failed") {
    cli::cli_abort(
      c("The GPUs could not be counted: {found$detail}", i = "{.fn fleet_doctor} checks more."),
      class = error_class("process"),
      call = NULL
    )
  }
  listed <- strsplit(Sys.getenv("CUDA_VISIBLE_DEVICES"), ", *")[[1]]
  numbers <- seq_len(attr(found, "gpus") %||% 0)
  if (length(listed)) listed[numbers] else as.character(numbers - 1)
}
