#' Load the weights of a checkpoint
#'
#' Puts the weights of the newest good checkpoint in a folder into a model. A
#' checkpoint is good if it is whole and its weights are finite. This needs no
#' data and starts no trainer, and it may be called while a fit is writing to
#' that folder.
#'
#' The model may be compiled or not, and on either backend. One that is not
#' built is built for the batches of the fit. It also gets the names of the
#' columns and levels that it was fitted on. Its optimizer is left as it is: to
#' go on training, give the folder to [fit_distributed()].
#'
#' Of a finished fit, the weights are those that it ended with, such as early
#' stopping's best or an optimizer's moving average.
#'
#' @param object A Keras model, with weights of the same shapes as in the fit.
#' @param checkpoint The folder that was given to [fit_distributed()].
#' @returns `object`, invisibly. It is changed in place. If there is no good
#'   checkpoint, or that is of another model, the error has the class
#'   `kerasfleet_error_checkpoint`, and the weights are left as they are.
#' @examplesIf identical(Sys.getenv("NOT_CRAN"), "true")
#' library(keras3)
#' new_model <- \() keras_model_sequential(10) |> layer_dense(1)
#' x <- scale(mtcars[-1])
#' folder <- tempfile()
#' new_model() |>
#'   compile("sgd", "mse") |>
#'   fit_distributed(x, mtcars$mpg, epochs = 3, checkpoint = folder)
#'
#' new_model() |> load_checkpoint(folder) |> predict(x[1:2, ])
#' @export
load_checkpoint <- function(object, checkpoint) {
  rlang::check_required(object)
  folder <- as_folder(if (!missing(checkpoint)) checkpoint, null_ok = FALSE, arg = "checkpoint")
  check_not_forked()
  check_model(object)
  # Ctrl-C must not leave half of the weights set.
  result <- suspendInterrupts(core()$load_checkpoint(object, path_for_core(folder)))
  for (text in result$warnings) {
    signal_notice(list(what = "warning", kind = "checkpoint", text = text))
  }
  if (!is.null(result$error)) {
    rlang::cnd_signal(core_error(result$error, call = environment()))
  }
  invisible(object)
}
