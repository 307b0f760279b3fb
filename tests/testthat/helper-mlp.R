# A seeded fit of the engine. `engine` has the arguments for set_engine(), and `...` those of mlp().
mlp_fit <- function(formula, data, ..., engine = list(), weights = NULL, seed = 1) {
  testthat::skip_if_not_installed("parsnip")
  mode <- if (is.factor(eval(formula[[2]], data))) "classification" else "regression"
  engine$control <- engine$control %||% on_thread()
  spec <- rlang::inject(parsnip::set_engine(parsnip::mlp(mode, ...), "kerasfleet", !!!engine))
  withr::with_seed(seed, parsnip::fit(spec, formula, data, case_weights = weights))
}

at_epoch <- function(predictions, epochs) {
  rows <- vctrs::vec_rbind(!!!predictions$.pred)
  rows[rows$epochs == epochs, -1]
}
