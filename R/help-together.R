# The rules for each case, which are too long to stand beside the code.
# A table's row must be one line, so these files have no limit on the length of lines.

#' @section What a member is:
#' Each member is the fit that these lines make, apart from rounding:
#'
#' ```r
#' set_random_seed(seed)
#' model <- build(...) # with its row of the grid
#' fit_distributed(model, x[rows, ], y[rows], validation_data = ..., seed = seed, devices = 1)
#' ```
#'
#' Its `seed` is a column of the result. The validation data is its fold's own rows, with their
#' sample weights. `patience` stands for [keras3::callback_early_stopping()] with
#' `restore_best_weights = TRUE`. A member does not depend on the others, nor on `devices`.
#'
#' Settings that differ only in variables, such as the learning rate or the first weights, share a
#' program. A number that is part of the code, such as the units, a dropout rate, a penalty or a
#' schedule's rate, makes another program, which costs a second or two.
#'
#' @section Endings:
#' | If | Then |
#' |---|---|
#' | A member's weights stop being finite | Its `status` is `"diverged"`, and a warning of class `kerasfleet_warning_divergence` names it. It has the weights of its last finite epoch, or its best with `patience`. The others go on. |
#' | `build` fails | The error names the row of the grid. Every model is built before any is trained. |
#' | The trainer or a link fails | It is replaced as in any fit, with the same result. |
#' | You press Ctrl-C, or there is an error | `fit_report()$members` has the finished members. At a `time_limit`, those are the result. |
#' | There is a `checkpoint` | Each member is kept there when it is finished. Those in training are kept as of their last whole epoch, at every `checkpoint_every` and at any ending. A later call takes over each member that has the same steps, first weights, data, rows and settings, on the same backend and version, and trains the rest. So a larger grid trains only what is new. With `seed = NULL` it takes the seed of the last call. The folder only grows. |
#'
#' @section Limits:
#' The weights of all members may take 2 GB, and a larger call is refused before any training. Each
#' device holds all the data, of which one array may have `2^28` values. Generators, datasets,
#' callbacks, `on_nan = "skip"`, models with `preprocess_samples()` and those of Keras 2 are
#' refused: call [fit_distributed()] in [fleet_map()] for those.
#'
#' @name fit_together
NULL
