#' The files of a checkpoint
#'
#' `checkpoint-NNNNNN.zip` is written as `kerasfleet-MARK.partial`, synced and renamed. Zip's
#' CRC-32 covers each member. Nothing is pickled, and nothing in it names code to run, or a
#' variable that the callbacks' and generators' own code does not assign.
#'
#' `variables/KEY/I.npy` is copy `I` of a variable: one for weights, and one for each replica
#' for metrics and batch statistics. Keys go by position: `model/0`, `optimizer/0`,
#' `metric/0`, and `other/0` for seeds and whatever else a step uses. Likewise,
#' `callback_arrays/` has the arrays of each callback, and `randomness/` the random streams
#' of the preprocessing. `final/` has the weights that the end of the fit has changed, such
#' as early stopping's best. `surroundings/MOMENT/NAME/` has a random stream that the fit has
#' moved, or the R `variables` that a callback shares with a generator, or those of the
#' `sources`. The moment is `now`, or the number of the passage at whose start they were so.
#' `manifest.json` has:
#'
#' * `format`, `version`: `"kerasfleet checkpoint"`, and 4
#' * `position`: The finished `epoch`s; the `step`s and `batches` of the next; and its
#'   `stage`: `start`, `training` or `validating`
#' * `position.cursor`: Where the next step begins in a pass over the data: the `offset` in
#'   its `unit` (`rows` or `batches`), the `epoch` in which the pass began, and whether it is
#'   `shuffled`. It is null for a source whose batches are not numbered.
#' * `passages`: For each pass over such a source: which `data`, its `epoch` and `steps`,
#'   whether it `ran_out`, and each worker's checksums of its `first` batches
#' * `epochs`, `stopped`, `seed`: The fit's last epoch, whether a callback stopped it, and
#'   its seed
#' * `steps`: The steps of the whole fit so far
#' * `backend`: `"TensorFlow"` or `"JAX"`
#' * `model`: The classes of the layers and the optimizer
#' * `identity.setup`: The script's `loss`, `optimizer`, learning `rate`, and what is
#'   `trainable`
#' * `identity.training`, `.validation`: The `shapes` and the `checksum` of arrays
#' * `identity.samples`: For each `batch_source()`, its `n`, and the index, epoch and
#'   checksum of some `batches`
#' * `identity.settings`: What each layer, the preprocessor and the optimizer report
#' * `identity.first_weights`: The `checksums` of those that were not drawn at random, and
#'   the earlier `training` of the model, with what it was `trained_with`
#' * `identity.computation`: The `libraries`, the made-up `batch`, a digest of the `r_code`,
#'   and the `probes`: for each step its `digest`, its `effects` on the variables, and their
#'   `blur` by rounding
#' * `identity.marks`: For each generator or dataset, digests of its code and variables
#' * `identity.random_seed`: The seed of `set_random_seed()`, or null
#' * `identity.call`, `.earlier_calls`: The `epochs`, `rate`, `rows` of a batch, `steps`,
#'   `workers` and `steering` callbacks of this call,
#'   and of those that the script made before it on the same model
#' * `identity.class_weight`, `.shuffle`: Those arguments
#' * `names`: The `columns` and `levels` that the model was first fitted on, by their place
#'   in a batch, such as `x` or `y[[2]]`
#' * `rate_key`: The key of the learning rate's variable, or null for a schedule
#' * `rebuilds`: For each call of a callback that froze, unfroze or compiled: the `callback`,
#'   the `moment` of the fit and the `arguments`; whether a step had been `traced` before;
#'   the `trainable` flag of each layer and weight afterwards; and the settings with which it
#'   `compiled`, if it did
#' * `signatures`: The kind of each traced step, and its batch's structure, types and shapes
#' * `latest`: The number of the last step that ran, and its outputs
#' * `logs`: Each finished epoch's number, from 0, and its metrics
#' * `callbacks`: For each callback's class and number, its changed attributes; and under
#'   `variables`, the R variables that callbacks set. What JSON lacks is an object with the
#'   key `array`, `number`, `bytes`, `dict` or `tuple`.
#' * `awaits_hook`: Whether the callbacks have yet to hear of the last step's end
#' * `starts`, `lock_step`: A digest of each part of the surroundings as the fit began; the
#'   kinds of step that callbacks watched one by one
#' * `log_bytes`: The size of each CSV log
#' * `variables`, `callback_arrays`, `randomness`, `surroundings`, `final`: For each key, the
#'   type of each array
#' * `elsewhere`: Null, or the `files` of frozen weights, and for the `members` that are left
#'   out here, their names there
#'
#' Earlier versions resume, and are followed by checkpoints of version 4. They are compared
#' by what they have.
#'
#' **Version 3** lacks `starts`, `lock_step`, `log_bytes`, `surroundings`, `final`, and of
#' `identity` the `computation`, `marks`, `random_seed` and `steering`. Its `loss` has a
#' digest of the text of each function.
#'
#' **Version 2** also lacks `steps`, `passages`, `names`, `awaits_hook`, `randomness`, and
#' all of `identity` but `setup`, `class_weight`, `training` and `validation`. A rebuild has
#' the name of a `hook` for its `moment`. In place of `callbacks` and `callback_arrays`, it
#' has the `counters` of early stopping, reduce on plateau and model checkpoints, and
#' `best_weights`.
#'
#' **Version 1** is of TensorFlow, and also lacks `position.cursor`, `backend`, `identity`,
#' `rate_key`, `rebuilds` and `elsewhere`. It is resumed by any fit of the same layers and
#' optimizer, at its own learning rate, and needs its own `batch_size` to go on at the same
#' row.
#'
#' @seealso `vignette("checkpoints")`, [load_checkpoint()]
#' @name checkpoint_format
NULL
