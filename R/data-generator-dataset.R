#' Make a dataset from an R generator
#'
#' Returns a real, prefetched `tf.data.Dataset`, which composes with
#' `tfdatasets::dataset_map()`, `dataset_shuffle()` and the rest. Its threads
#' never call R: [fit_distributed()], [evaluate_distributed()] and
#' [predict_distributed()] push the generator's batches in. Anywhere else it
#' has only its first batches, for `reticulate::iter_next()` to inspect, and
#' then raises an error. Inspecting them does not use them up.
#'
#' The first `prefetch` batches are drawn at once, and fix the dataset's types
#' and shapes. The number of rows may always vary, and so may any axis that
#' varies among them. Like any prefetched pipeline, one that is built on this
#' dataset drops what it has read ahead when a run ends.
#'
#' @param generator A function that returns the next batch as a list, or `NULL`
#'   at the end of a pass.
#' @param prefetch How many batches the dataset reads ahead.
#' @returns A `tf.data.Dataset`.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' dataset <- generator_dataset(\() list(matrix(runif(24, 0, 255), 8), rnorm(8))) |>
#'   tfdatasets::dataset_map(\(x, y) list(x / 255, y))
#'
#' model <- keras_model_sequential(3) |> layer_dense(1)
#' model |> compile(loss = "mse")
#' model |> fit_distributed(dataset, steps_per_epoch = 20)
#' @export
generator_dataset <- function(generator, prefetch = 4) {
  check_generator(generator)
  prefetch <- as_count(prefetch, null_ok = FALSE)
  first <- draw_first_batches(generator, prefetch)

  # The dataset knows its generator only by an id; see `the`. First forget the generators whose
  # datasets Python has freed.
  make_dataset <- core()$make_generator_dataset
  the$inlets <- the$inlets %||% reticulate::import("weakref")$WeakValueDictionary()
  live <- unlist(reticulate::iterate(the$inlets$keys()))
  the$generators <- the$generators[names(the$generators) %in% live]
  the$datasets <- (the$datasets %||% 0L) + 1L
  id <- paste("dataset", the$datasets)
  made <- make_dataset(id, first, prefetch, the$inlets)
  if (!is.null(made$error)) {
    rlang::cnd_signal(core_error(made$error))
  }
  the$generators[[id]] <- generator
  if (requireNamespace("tfdatasets", quietly = TRUE)) {
    # tfdatasets marks its own datasets so, for printing and dispatch.
    class(made$dataset) <- c("tf_dataset", class(made$dataset))
  }
  made$dataset
}

# Up to `count` batches. If the pass ends sooner, the last element is NULL.
draw_first_batches <- function(generator, count, call = caller_env()) {
  first <- list()
  for (number in seq_len(count)) {
    batch <- rlang::try_fetch(
      drawn_as_core(generator()),
      error = function(cnd) {
        rlang::cnd_signal(generator_error("dataset's", number, cnd, call = call))
      }
    )
    first[number] <- list(batch)
    if (is.null(batch)) {
      break
    }
  }
  first
}
