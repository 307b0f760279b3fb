#' Train on another machine, by ssh or as a Slurm job
#'
#' These make a `launcher` for [fleet_control()], [fleet_doctor()] or the `.launchers` of
#' [fleet_map()]. The training then runs on the *far machine*, while your data, callbacks and
#' checkpoints stay in your session. An account there is enough: that machine needs Linux, but no
#' R, no Keras and no open port. `vignette("launcher")` has worked examples.
#'
#' @param host,via The machine as you would name it to `ssh`, such as `"me@gpu-box"`. For Slurm it
#'   is a login node, and `NULL` means that R is running on one.
#' @param python The path of a Python on the far machine that has the backend in this session's
#'   version. `NULL` has one installed.
#' @param before Shell code that the far machine runs first, such as `"module load cuda"`. Under
#'   Slurm the login node runs it, and the job inherits its environment. If an element of it fails,
#'   so does the call. No other argument is read by a shell.
#' @param options More options for `ssh`, such as `c("-p", "2222")`, or for `srun`, such as
#'   `c("--partition=gpu", "--cpus-per-task=8", "--mem=32G")`. A job always has one node and one
#'   task. The options for ssh to reach `via` belong in `~/.ssh/config`.
#' @param gpus The job's number of GPUs, which may be 0, or their type and number, as in `"a100:2"`.
#'   Left out, it yields to an option such as `--gres=gpu:2`.
#' @param time The job's time limit: minutes, a [difftime], or text as Slurm takes it, such as
#'   `"2:00:00"`. When it runs out, another job is submitted, and the fit goes on.
#' @returns An object of class `kerasfleet_launcher`. To make one reaches no machine.
#' @seealso "Launchers" in [fleet_control()], for what happens when a link fails.
#' @examples
#' fleet_control(launcher = launcher_ssh("gpu-box"))
#'
#' launcher_slurm(gpus = 4, time = "2:00:00", via = "login", before = "module load cuda")
#' @export
launcher_ssh <- function(host, python = NULL, before = NULL, options = NULL) {
  rlang::check_required(host)
  host <- as_host(host)
  name <- sprintf('launcher_ssh("%s")', host)
  options <- as_options(options)
  new_launcher(name, host, python, before, ssh = options)
}

#' @rdname launcher_ssh
#' @export
launcher_slurm <- function(
  gpus = 1,
  time = NULL,
  via = NULL,
  python = NULL,
  before = NULL,
  options = NULL
) {
  count <- if (rlang::is_scalar_integerish(gpus)) format(gpus, scientific = FALSE) else gpus
  if (!is_word(count, "([[:alnum:]][[:alnum:]._-]*:)?[0-9]+")) {
    abort_must_be(gpus, 'a number of GPUs, or a type and a number such as "a100:2"')
  }
  options <- as_options(options)
  names_gpus <- any(grepl("^(--gres=.*gpu|--gpus|-G)", options))
  has_gpus <- !grepl("(^|:)0+$", count) && !(names_gpus && missing(gpus))
  job <- c(
    options,
    if (has_gpus) paste0("--gpus-per-node=", count),
    if (!is.null(time)) paste0("--time=", as_job_time(time))
  )
  via <- if (!is.null(via)) as_host(via)
  name <- sprintf("launcher_slurm(%s)", if (is.null(via)) "" else sprintf('via = "%s"', via))
  new_launcher(name, via, python, before, job = job, has_gpus = has_gpus || names_gpus)
}

# The fields are those of `Recipe` in inst/python/kerasfleet/launcher/commands.py.
new_launcher <- function(name, host, python, before, ..., call = caller_env()) {
  if (!is.null(python) && !is_word(python, "[^-].*")) {
    abort_must_be(python, "the path of a Python on the far machine", call = call)
  }
  if (!is.null(before) && (!is.character(before) || anyNA(before))) {
    abort_must_be(before, 'shell code, such as "module load cuda"', call = call)
  }
  fields <- list(name = name, host = host, python = python, before = as.list(unname(before)), ...)
  structure(fields, class = "kerasfleet_launcher")
}

#' @export
print.kerasfleet_launcher <- function(x, ...) {
  fields <- list(
    python = x$python %||% "to be installed by uv",
    before = if (length(x$before)) paste(x$before, collapse = " && "),
    options = c(x$ssh, x$job)
  )
  values <- vapply(Filter(length, fields), paste, "", collapse = " ")
  cat(paste("<kerasfleet_launcher>", x$name), paste(" ", format(names(values)), values), sep = "\n")
  invisible(x)
}

is_word <- function(x, pattern) {
  rlang::is_string(x) && grepl(sprintf("^(?:%s)\\z", pattern), x, perl = TRUE)
}

# ssh may put a host's name into the shell code of a ProxyCommand.
as_host <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (!is_word(x, "(ssh://)?([\\w][\\w.+@-]*@)?[\\w\\[:][\\w.:%\\[\\]-]*")) {
    abort_must_be(x, 'the name of a machine, such as "me@gpu-box"', arg = arg, call = call)
  }
  if (grepl("^[^:]*:[0-9]+$", x)) {
    text <- '{.arg {arg}} cannot have a port. Write it as {.val {paste0("ssh://", x)}}.'
    abort_argument(text, call = call)
  }
  unname(x)
}

# Joins each value to its option. Apart, a value of an option that takes none would be the command.
as_options <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  is_option <- grepl("^--?[^-]", x)
  if (any(grepl("[[:space:]]--?[[:alpha:]]", x[is_option]))) {
    abort_argument("{.arg {arg}} must have each option as a string of its own.", call = call)
  }
  is_value <- !is_option &
    c(FALSE, grepl("^(-[[:alnum:]]+|--[[:alnum:]][[:alnum:]-]*)$", x))[seq_along(x)]
  if (!is.null(x) && (!is.character(x) || anyNA(x) || !all(is_option | is_value))) {
    abort_must_be(
      x,
      'options that begin with "-", each with one value at most',
      arg = arg,
      call = call
    )
  }
  join <- function(words) paste(words, collapse = if (startsWith(words[[1]], "--")) "=" else "")
  unname(lapply(split(as.character(x), cumsum(is_option)), join))
}

as_job_time <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  time <- if (inherits(x, "difftime")) as.numeric(x, units = "mins") else x
  if (is_number(time) && time > 0) {
    time <- format(ceiling(time), scientific = FALSE)
  }
  if (!is_word(time, "([0-9]+-)?[0-9]+(:[0-9]+){0,2}")) {
    abort_must_be(x, 'a number of minutes, or a time such as "2:00:00"', arg = arg, call = call)
  }
  time
}

as_launcher <- function(x, ..., arg = caller_arg(x), call = caller_env()) {
  if (is.null(x) || inherits(x, "kerasfleet_launcher")) {
    return(unclass(x))
  }
  if (!is.character(x) || !length(x) || anyNA(x) || !nzchar(x[[1]])) {
    what <- "from launcher_ssh() or launcher_slurm(), or the words of a command that starts Python"
    abort_must_be(x, what, arg = arg, call = call)
  }
  # No shell is there to expand the program's own path.
  as.list(c(path.expand(x[[1]]), unname(x[-1])))
}

# A share (see share_devices()) for each launcher of fleet_map().
as_launchers <- function(x, has_devices, call = caller_env()) {
  if (is.null(x)) {
    return(NULL)
  }
  launchers <- if (inherits(x, "kerasfleet_launcher")) list(x) else x
  if (!is.list(launchers) || !length(launchers) || any(vapply(launchers, is.null, TRUE))) {
    what <- 'a list of launchers, such as list(launcher_ssh("gpu-1"), launcher_ssh("gpu-2"))'
    abort_must_be(x, what, arg = ".launchers", call = call)
  }
  if (has_devices) {
    abort_argument(
      c(
        "{.arg .launchers} cannot be given with {.arg devices}, {.arg devices_each} or
         {.arg .compute}.",
        i = "A fit uses all the GPUs that its launcher reaches."
      ),
      call = call
    )
  }
  lapply(seq_along(launchers), function(place) {
    arg <- sprintf(".launchers[[%d]]", place)
    list(launcher = as_launcher(launchers[[place]], arg = arg, call = call), name = arg)
  })
}
