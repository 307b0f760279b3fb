# The rules for each case, which are too long to stand beside the code.
# A table's row must be one line, so these files have no limit on the length of lines.

#' What a checkpoint keeps, and when it is resumed
#'
#' These are the rules for the argument `checkpoint` of [fit_distributed()].
#' `vignette("checkpoints")` shows its use, and [checkpoint_format] describes the files.
#'
#' @section When a checkpoint is written:
#' | Moment | Rule |
#' |---|---|
#' | Every ending, early or not, and every `checkpoint_every` seconds | Always |
#' | An epoch's end | Always below 4 MB. A larger checkpoint is written while the fit goes on, and some are skipped, so that saving takes about a tenth of the time. |
#' | The weights are not finite | Never. A fit that diverges saves the weights from before the bad step. With `on_nan = "continue"`, it warns, and the last finite checkpoint stays. |
#'
#' @section What is resumed:
#' | Part | How it goes on |
#' |---|---|
#' | The weights, optimizer, seeds, running metrics and history | As they were. On the other backend, the last digits and the noise of dropout then differ from the unbroken fit's. |
#' | The random streams of R, Python, NumPy and TensorFlow | Where they were, also after a finished fit is loaded. An object from `numpy.random.default_rng()` starts from its seed again. |
#' | Arrays and a `batch_source()` | At the next batch. With another `batch_size` or number of workers, arrays go on at the same row, and an epoch that covers all rows ends with them. |
#' | A generator or a dataset | If it yields its first batches again, the trained ones are drawn and passed over. Otherwise the fit trains on what comes next. A message says which it is. |
#' | A callback's values | It gets back the numbers, text, arrays, Keras variables and lists of them that it had changed since `on_train_begin`: in `self` or `private`, or set with `<<-` or as `env$name`. Callbacks are matched by their class, in order, and variables by their names. |
#' | A callback's hooks | `on_train_begin` is called again, and so is `on_epoch_begin` for the resumed epoch. So is a hook that had frozen, unfrozen or compiled the model, or set a value for its first trace. What these calls do a second time is then taken back. A finished fit runs `on_train_end` each time it is loaded. |
#' | A CSV log | It has each epoch once. |
#'
#' @section The same fit, or another:
#' `resume` in [fleet_control()] says what happens to a checkpoint that is already in the folder. In a
#' cluster, the first worker decides for all.
#'
#' | `resume` | Effect |
#' |---|---|
#' | `"auto"` | Resumes the same fit. Another is a `kerasfleet_error_checkpoint` that says what differs, and leaves the folder and the model's weights as they are. |
#' | `"always"` | Resumes any checkpoint whose weights have the model's shapes, at its epoch and step. The optimizer's state is taken only for the same kind of optimizer and the same trainable weights. A message names what was not restored. |
#' | `"never"` | Starts afresh. The old files are renamed to `superseded-NNNNNN.zip`, which no fit resumes, and are removed once there is a new checkpoint. |
#'
#' | What differs | Verdict |
#' |---|---|
#' | What the steps compute: the layers, loss, metrics and optimizer, with all their code and every value that it uses | Another fit |
#' | A setting that a layer, the preprocessor or the optimizer reports, or which weights are trainable | Another fit |
#' | `seed` or the seed of `set_random_seed()`, where both runs have one; `shuffle`, `steps_per_epoch` or `class_weight` | Another fit |
#' | The first weights of Keras's own layers, where they were loaded, set or trained. If an earlier fit in the script is not repeatable, its epochs and steps stand for them. | Another fit |
#' | The arrays, in shape or in any value | Another fit. But `validation_data` may be added or left out. |
#' | The `n` of a `batch_source()`, or its first or last batch | Another fit |
#' | The generator or dataset of a finished fit | Another fit, unless it yields the same first batches, or is the same function with the same variables, or the same pipeline over the same arrays |
#' | The learning rate, one of Keras's schedules, `batch_size`, or Keras's callbacks for the rate or for early stopping | The new setting holds for the steps that are left; for the first three, a message says so. If no step is left, it is another fit. |
#' | Fewer `epochs` than have been trained | Another fit |
#' | More `epochs`; any other callbacks; a second call on the same model | The same fit. More `epochs` do not continue a fit that the same early stopping has ended. |
#'
#' @section How the steps are compared:
#' A fit with a `checkpoint` traces its steps once more, for four rows and one CPU, and keeps a digest of
#' each trace. It also runs them in the session on made-up weights and a made-up batch, and keeps two numbers
#' for the change of each variable. None of your data goes into either.
#'
#' | The later run has | It goes by |
#' |---|---|
#' | The same backend and versions | The digests, exactly |
#' | Another backend or other versions | Those numbers, to about 0.1%, with noise turned off |
#' | Another backend or other versions, and over 16 million weights or a million values in four rows | The text of the model's R functions, and the plain values that they name |
#'
#' @section The folder:
#' | Case | Rule |
#' |---|---|
#' | Old checkpoints | The two newest are kept. A file is removed or renamed only if both its name and its content show that kerasfleet wrote it. |
#' | A damaged checkpoint | It is passed over, with a warning, and left there. |
#' | Two fits at once | Only one may use a folder. It holds a lock on `.kerasfleet-lock`. |
#' | The folder is deleted during the fit | It is made again. If another fit has taken it by then, that fit's files are left alone. |
#' | Writing takes over a minute, plus a second for every 2 MB | The fit warns and goes on. If its last checkpoint fails too, that is a `kerasfleet_error_checkpoint`, and the model holds all its steps. |
#' | The frozen weights come to 8 MB | They go into `frozen-MARK-a.zip`, which a resumed fit uses too, so a checkpoint costs only what has changed. `frozen-MARK-b.zip` is a spare copy, which is given up if the disk is full. Move the folder as a whole. |
#'
#' @name checkpoints
NULL
