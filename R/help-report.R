# The rules for each case, which are too long to stand beside the code.
# A table's row must be one line, so these files have no limit on the length of lines.

#' @section How the work is paced:
#' | Subject | Rule |
#' |---|---|
#' | Short steps | Small batches of one shape are sent and run together, up to 25 ms of steps at a time, or 100 ms over a slow link. The result is that of single batches, bit for bit. A callback with batch hooks turns this off. |
#' | Preparing a batch | The trainer prepares the next while the last runs: on the devices on JAX, and in the host's memory on TensorFlow. |
#' | New shapes on JAX | Each is compiled once, also a short last batch, and a restart on one machine reuses that. After eight, a message suggests padding. A trainer keeps up to 256, and fewer near Linux's limit on memory mappings; it then drops them all. |
#' | A shuffled array of over a million values | It is copied into shared memory once, and only row numbers travel. If it would fill half of that memory, the session picks the rows itself. On JAX it also goes to the GPUs, if it needs at most a third of their free memory. |
#' | Trained batches | They are kept until a *snapshot* of the weights covers them: in shared memory, and in an unnamed temporary file once they would fill half of that, or 2 GB. |
#' | A snapshot within an epoch | It has only the variables that steps change. It is taken after 16 MB of batches, 1,000 groups of them or 10 seconds, once 40 times its cost has passed. It is taken at any cost once the batches come to both 2 GB and four times its size, or the disk has no room for that. |
#' | Steps during that snapshot | They go on if it needs at most a third of the GPUs' free memory. On CPUs and in a cluster, they wait. |
#' | An epoch's end | It takes a snapshot. One of 16 MB or more is left out until 40 times its cost has passed, if no code can notice; see below. |
#' | A snapshot's memory | One of 256 MB or more becomes the model as soon as it is whole. A smaller one is kept beside the model until the epoch ends, and so is any with a `seed` and data other than arrays, since a generator may call the model. An optimizer's fresh slots take no memory in the session. |
#' | Looking for NaN | On CPUs the weights are looked at with each snapshot and at each epoch's end. On a GPU, the devices look after each step, and the host does not wait for them. |
#'
#' No code can notice that the session's model lags behind if all of these hold:
#'
#' * The data is arrays, or a [batch_source()] with `workers`, and the model does not preprocess it.
#' * The metrics are Keras's own, or plain functions.
#' * The callbacks are among `callback_csv_logger()`, `callback_reduce_lr_on_plateau()`,
#'   `callback_terminate_on_nan()`, and `callback_early_stopping()` without `restore_best_weights`.
#' * No checkpoint is due, and the fit is not in a cluster.
#'
#' @name fit_report
NULL
