#' This worker's place in a cluster
#'
#' When several copies of a script run as the tasks of a Slurm step, or as the
#' workers in `TF_CONFIG`, these say which copy this is, and how many there are.
#' A generator needs them to pick its own share of the data. Arrays and a
#' [batch_source()] are divided without them. See `vignette("clusters")`.
#'
#' @returns A whole number. `fleet_rank()` counts from 1. Outside a cluster both
#'   are 1.
#' @examples
#' files <- sprintf("part-%d.csv", 1:8)
#' files[seq_along(files) %% fleet_size() == fleet_rank() - 1]
#' @export
fleet_rank <- function() {
  place_in_cluster()$rank
}

#' @rdname fleet_rank
#' @export
fleet_size <- function() {
  place_in_cluster()$size
}

place_in_cluster <- function(call = caller_env()) {
  if (Sys.getenv("TF_CONFIG") == "" && Sys.getenv("SLURM_STEP_NUM_TASKS") %in% c("", "1")) {
    return(list(rank = 1L, size = 1L))
  }
  if (!isNamespaceLoaded("keras")) {
    loadNamespace("keras3") # It tells reticulate which Python to provide.
  }
  place <- core()$place_in_cluster(environment_for_core())
  if (!is.null(place$error)) {
    rlang::cnd_signal(core_error(place$error, call = call))
  }
  place
}
