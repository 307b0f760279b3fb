# A ledger says where each item of a fleet_map() stands. `outcomes` has what read_outcome() has
# given for each item, or NULL. `queue` has the items that are waiting for a process. After a
# `fatal` error, no more items are run.
new_ledger <- function(outcomes) {
  rlang::new_environment(list(
    outcomes = outcomes,
    queue = which(!lengths(outcomes)),
    losses = integer(length(outcomes))
  ))
}

tries_per_item <- 3

waiting_count <- function(ledger) length(ledger$queue)

finished_count <- function(ledger) sum(lengths(ledger$outcomes) > 0)

is_finished <- function(ledger, item) !is.null(ledger$outcomes[[item]])

next_item <- function(ledger) {
  item <- ledger$queue[[1]]
  ledger$queue <- ledger$queue[-1]
  item
}

put_back <- function(ledger, item) ledger$queue <- union(item, ledger$queue)

note_outcome <- function(ledger, item, outcome) {
  ledger$outcomes[[item]] <- outcome
  ledger$queue <- ledger$queue[ledger$queue != item]
  if (isTRUE(outcome$is_fatal)) {
    note_fatal_error(ledger, outcome$error)
  }
}

note_fatal_error <- function(ledger, error) ledger$fatal <- error

# The item's process was lost. `ending` completes "Its process ...".
note_loss <- function(ledger, item, ending) {
  ledger$losses[[item]] <- ledger$losses[[item]] + 1L
  if (ledger$losses[[item]] < tries_per_item) {
    put_back(ledger, item)
    text <- sprintf("Starting item %d again, since its process %s", item, ending)
    signal_notice(list(what = "message", kind = "process", text = text))
  } else {
    text <- sprintf("%d processes were lost on this item. The last %s", tries_per_item, ending)
    note_outcome(
      ledger,
      item,
      list(error = rlang::error_cnd(error_class("process"), message = text))
    )
  }
}

# Each item's value or error. `with_models(item, outcome)` gives a value that holds models.
close_ledger <- function(ledger, with_models) {
  unfinished <- ledger$fatal %||%
    rlang::error_cnd(
      error_class("unfinished"),
      message = "fleet_map() was interrupted before this item had finished."
    )
  ledger$outcomes[!lengths(ledger$outcomes)] <- list(list(error = unfinished))
  lapply(seq_along(ledger$outcomes), function(item) {
    outcome <- ledger$outcomes[[item]]
    ledger$outcomes[[item]]$models <- NULL # A model's bytes are freed once it is loaded.
    outcome$error %||% if (length(outcome$models)) with_models(item, outcome) else outcome$value
  })
}

failed_items <- function(ledger) {
  which(vapply(ledger$outcomes, function(outcome) !is.null(outcome$error), TRUE))
}
