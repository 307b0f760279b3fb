# The rules for each case, which are too long to stand beside the code.
# A table's row must be one line, so these files have no limit on the length of lines.

#' @section Sources of data:
#' Training and validation each take any of these.
#'
#' | Source | Notes |
#' |---|---|
#' | Arrays, sparse matrices, data frames, and lists of them | Read in place, and made dense one batch at a time. A large array that is shuffled is copied once. |
#' | An R function, or a coro generator | Returns the next batch, or `NULL` to end an epoch. It is called exactly once for each step, and never ahead into the next epoch. |
#' | `batch_source(fn, n, workers)` | Parallel, and exactly resumable. See `vignette("performance")`. |
#' | A tfdatasets pipeline | May hold R code in `tf$py_function()` or `tf$numpy_function()`. |
#' | `generator_dataset(generator)` | An R generator as the start of such a pipeline. |
#' | A Python iterator or a `PyDataset` | |
#'
#' The names `x`, `y` and `sample_weight` in a batch are matched in any order and letter case. Several
#' inputs or outputs are matched by name, else in Keras's order, and a data frame by column. Batches
#' may vary in rows, and in length where the model allows it.
#'
#' @section Columns and levels:
#' A model remembers the column names and factor levels that it was first fitted on. Later batches,
#' validation data and later calls are matched to them by name, and columns in any letter case.
#'
#' | The later data has | Result |
#' |---|---|
#' | Its columns or levels in another order, or fewer levels | Matched, with a message |
#' | Text, or a generator's factor, where a factor was | Numbered as that factor |
#' | A column more | Passed over, with a warning |
#' | A column missing, or a row with a new level | An error that names it |
#' | No names | Taken by position |
#'
#' The names stay with the model in this session, in its checkpoints and through `fleet_map()`. Keras's own
#' file has no place for them, so a model from `load_model()` goes by position, and says so once. A dataset's
#' arrays have no names.
#'
#' @section Callbacks:
#' | Case | What happens |
#' |---|---|
#' | A callback changes weights, the learning rate or `stop_training` | The change goes to the trainer. |
#' | It freezes layers, or compiles again | That takes effect once it calls `model$make_train_function(force = TRUE)`. |
#' | It has batch hooks of its own | The trainer pauses and sends its state after every step, which is slow for a large model. The progress bar and `callback_terminate_on_nan()` do not cause this. |
#' | On JAX, or in a strategy's scope | The model and its optimizer are built before `on_train_begin`. If the model does not know its input's shape, the first batch is drawn by then. |
#' | It, or a generator, forks or calls `evaluate_distributed()` and the like | Both are allowed. An inner call runs on its own worker alone, and Ctrl-C or a signal ends both calls. |
#'
#' @section Code that uses several rows at once:
#' All such code gives one device's answer, and so do batch normalisation, dropout and other noise. On
#' JAX the compiler divides any step among the devices. On TensorFlow, a step is divided only where its
#' operations prove that the answer stays the same:
#'
#' | On TensorFlow | Runs on |
#' |---|---|
#' | A compiled loss or metric that sums, ranks or compares across rows | Every device. Each is given the whole batch's targets and predictions, which takes memory for a large output. |
#' | Layers, `add_loss()` and steps that treat each row alone, apart from sums and means that end in a loss, a metric or a log. That covers the usual code of a variational autoencoder, a GAN, a transformer or LoRA. | Every device |
#' | `layer_mix_up()`, `layer_cut_mix()`, `Mosaic`, `layer_equalization()`, `layer_rand_augment()`, `layer_aug_mix()`, `layer_random_elastic_transform()`, `layer_mel_spectrogram()` with decibels, a `layer_text_vectorization()` that pads to the longest row, and a stateful RNN | One device. Apply such a layer in the dataset instead, or use JAX. |
#' | A step that keeps a variable made from rows, or that goes by a fixed number of them such as `x$shape[[1]]` | One device. For the number of rows, write `op_shape(x)[[1]]`. |
#' | Any other step | One device, unless you give `step_reduction` to [fleet_control()]. |
#'
#' For one device, a message names the layer and the operation. In a cluster, that is an error.
#'
#' @section What differs from fit():
#' | Subject | Under `fit_distributed()` | What to do |
#' |---|---|---|
#' | A model's own `fit()`, `evaluate()` or `predict()` | Refused, unless the same class defines `preprocess_samples()`. The method is then taken only to apply that, as in KerasHub. | Move the code into `preprocess_samples()`, a step or a callback. |
#' | `run_eagerly = TRUE`; the torch backend; sparse or ragged tensors; a count of 0 steps | Refused by name. | |
#' | `steps_per_execution` | Ignored. Short steps are grouped anyway. | |
#' | The order of shuffled data | Is not the one that `fit()` draws from the same seed. A dataset is opened once for each pass, while `fit()` opens it more often, and so skips some of its orders. | To compare the two, use `shuffle = FALSE`, or `reshuffle_each_iteration = FALSE` in `dataset_shuffle()`. |
#' | `NA` in a batch | An error with its position. | `fleet_control(allow_na = TRUE)` |
#' | A step that makes the weights or the optimizer's state NaN or Inf | An error, and the model is as it was before that step. | `fleet_control(on_nan = "continue")` |
#' | A label out of range, for one of Keras's sparse cross-entropies | An error with its row. Where your own loss or step passes the labels on, the fit stops before that batch: on JAX and on a GPU, with the error for weights that are not finite. | For labels from 1, `as.integer(y) - 1L` |
#' | A factor from a generator | An error, since batches may differ in levels, unless the model knows the levels already. | `as.integer(y) - 1L` |
#' | A generator | Its error is an error, not a warning. It sees the model as the last epoch left it. For validation, it moves on from epoch to epoch. | |
#' | A `PyDataset`'s `workers` | Are not used. | `batch_source()` |
#' | `callback_backup_and_restore()` | Refused. | `checkpoint =` |
#' | `on_train_end` | Is not called after an error or an interrupt. Built-in callbacks' files are closed all the same. | |
#'
#' On TensorFlow alone:
#'
#' | Subject | Under `fit_distributed()` | What to do |
#' |---|---|---|
#' | `py_function()` in a model | Refused by name. | Use `op_*()` functions. |
#' | Raw `tf$random` ops, and Keras 2's dropout | Keep their state outside the model, so neither `seed` nor a restart repeats them. With a `seed`, a warning says so. | Use Keras 3's `random_*()` functions. |
#' | `jit_compile` | Holds on one replica only. On a machine with a GPU, `TRUE` acts like `"auto"`: XLA is left out where it cannot compile the step, or under the remedy `deterministic`. | |
#' | The older `keras` package | Works, with keras3's argument names and defaults, so `initial_epoch` counts from 1. | |
#'
#' On JAX alone, a metric that a layer updates in `call()` has its value, which `fit()` loses.
#'
#' | Refused on JAX | Instead |
#' |---|---|
#' | A host callback in the model, such as `jax$pure_callback()` or `jax$debug$print()` | Use `op_*()` functions, or a Keras callback. |
#' | Text that reaches the model | Turn it into numbers in the source, or in `preprocess_samples()`. |
#' | Whole numbers that do not fit 32 bits | Call `Sys.setenv(JAX_ENABLE_X64 = "true")` before Keras starts. |
#' | A metric that is updated where the step does not return its state | Update it in `compute_metrics()`. |
#' | A call in a fork, as under `mclapply()`, once JAX has started | Use `fleet_map()`. |
#' | A Keras distribution that is in force | Leave out `set_distribution()`, and give `devices`. |
#' | In a cluster, batches of one step that differ in more than their rows | Pad them alike on all workers. |
#'
#' @section Endings:
#' A *snapshot* is the state of the weights and the optimizer, as the trainer last sent it.
#'
#' | Ending | `status` | The model holds | Then |
#' |---|---|---|---|
#' | The last epoch | `completed` | every step | The history is returned. |
#' | A callback, or the end of the data | `stopped` | every step | The history is returned. |
#' | Ctrl-C | `interrupted` | the steps up to the one in flight | Your code stops, and `fit_report()$history` has the history. With `on_interrupt = "return"`, the history is returned. |
#' | A second Ctrl-C | `interrupted` | the last snapshot | The same. |
#' | `fleet_control(time_limit =)` | `stopped` | the steps up to the one in flight | The history is returned, with a message. A generator or callback gets 2 seconds to return. |
#' | An error in a generator, a batch or a callback | `failed` | every earlier batch | A classed error, with yours as its `parent`. |
#' | A step that diverges | `failed` | every earlier step | A `kerasfleet_error_divergence`. |
#' | A trainer that cannot be mended | `failed` | the last snapshot | A `kerasfleet_error_trainer`, with the end of its log. |
#' | SIGTERM, SIGUSR1 or SIGHUP | `preempted` | the steps up to the one in flight | R exits with status 128 plus the signal. |
#' | R is killed | | | The last checkpoint is whole. |
#'
#' Unless R was killed, [fit_report()] then has the finished epochs, and a fit with a `checkpoint` has
#' written one. Both count exactly the steps that are in the weights. All processes, threads, shared
#' memory and temporary files are gone, or go at the end of the [with_fleet()] around the call.
#'
#' | Case | What happens |
#' |---|---|
#' | R is killed | Its trainer and loaders end too. Only R's own temporary folder stays. |
#' | A new trainer is still catching up | The model holds the steps that this trainer has got to. |
#' | On JAX, steps take under 1.5 seconds | Two steps may be in flight. |
#' | A library or your `tryCatch()` swallows a Ctrl-C | The fit ends all the same. Code that still runs 2 seconds later is interrupted again. |
#' | Ctrl-Z | On Linux the trainer is suspended with R. Elsewhere it finishes the queued batches and waits, as loaders do everywhere. |
#' | SIGTERM, SIGUSR1 or SIGHUP, to R or to the whole job | R exits within 10 seconds. A step gets 6 of them, before the last snapshot is saved instead. A checkpoint that is being written is finished. |
#' | SIGHUP under `nohup` | It stays ignored. |
#' | Such a signal outside a fit | R handles it as usual, which for SIGUSR1 is to overwrite `.RData`. |
#'
#' @name fit_distributed
NULL
