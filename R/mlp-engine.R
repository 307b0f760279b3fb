# Makes kerasfleet_mlp() the engine "kerasfleet" of parsnip's mlp(), and kerasfleet_bag() that of
# its bag_mlp().

# parsnip is only suggested, and may be loaded before or after this package.
register_with_parsnip <- function() {
  setHook(packageEvent("parsnip", "onLoad"), function(...) register_mlp())
  if (isNamespaceLoaded("parsnip")) register_mlp()
}

# What tune tries for each argument, unless it is given a grid. Each is a function of dials.
mlp_ranges <- list(
  hidden_units = list(range = c(4L, 64L)),
  penalty = list(range = c(-6, -1)),
  dropout = list(range = c(0, 0.5)),
  epochs = list(range = c(10L, 200L)),
  activation = list(values = c("relu", "elu", "gelu", "silu", "tanh")),
  learn_rate = list(range = c(-3.5, -1.5)),
  batch_size = list(range = c(4L, 8L)),
  stop_iter = list(),
  class_weights = list()
)

bag_ranges <- list(
  hidden_units = list(range = c(16L, 128L)),
  penalty = list(range = c(-3, 0)),
  epochs = list(range = c(10L, 200L)),
  class_weights = list()
)

register_mlp <- function() {
  register_engine("mlp", "kerasfleet_mlp", mlp_ranges)
  register_engine("bag_mlp", "kerasfleet_bag", bag_ranges)
}

register_engine <- function(model, fun, ranges) {
  if ("kerasfleet" %in% parsnip::get_from_env(model)$engine) {
    return(invisible())
  }
  register_mode(model, fun, "regression", types = c("numeric", "raw"))
  register_mode(model, fun, "classification", types = c("class", "prob", "raw"))
  # tune attaches these on its workers, where the function in `model` needs keras3.
  for (package in c("kerasfleet", "keras3")) {
    parsnip::set_dependency(model, "kerasfleet", package)
  }
  for (name in names(ranges)) {
    func <- c(list(pkg = "dials", fun = name), ranges[[name]])
    has_submodel <- model == "mlp" && name == "epochs"
    parsnip::set_model_arg(model, "kerasfleet", name, name, func, has_submodel = has_submodel)
  }
}

register_mode <- function(model, fun, mode, types) {
  parsnip::set_model_engine(model, mode, "kerasfleet")
  fit <- list(
    interface = "data.frame",
    protect = c("x", "y", "weights"),
    func = c(pkg = "kerasfleet", fun = fun),
    defaults = list()
  )
  parsnip::set_fit(model, mode, "kerasfleet", fit)
  encoding <- list(
    predictor_indicators = "traditional",
    compute_intercept = TRUE,
    remove_intercept = TRUE,
    allow_sparse_x = TRUE
  )
  parsnip::set_encoding(model, mode, "kerasfleet", encoding)
  for (type in types) {
    args <- list(object = quote(object$fit), new_data = quote(new_data), type = type)
    prediction <- list(pre = NULL, post = NULL, func = c(fun = "predict"), args = args)
    parsnip::set_pred(model, mode, "kerasfleet", type, prediction)
  }
}

# Earlier releases of parsnip drop some of the engine's arguments. DESCRIPTION has these too.
oldest_tidymodels <- c(parsnip = "1.6.1", tune = "2.1.0")

check_tidymodels <- function(package, call = caller_env()) {
  oldest <- oldest_tidymodels[[package]]
  if (isNamespaceLoaded(package) && package_version(getNamespaceVersion(package)) < oldest) {
    abort_argument(
      c(
        'The engine "kerasfleet" needs {package} {oldest} or later, and this is
         {getNamespaceVersion(package)}.',
        i = 'Call {.code install.packages("{package}")}, and restart R.'
      ),
      call = call
    )
  }
}

# A formula turns dates into days and times into seconds, before the engine sees them. So its terms
# are made to give new data the unit that the fit's data had.
#' @exportS3Method generics::fit
fit.mlp <- function(object, formula, data, ...) {
  fitted <- NextMethod()
  terms <- fitted$preproc$terms
  if (identical(object$engine, "kerasfleet") && !is.null(attr(terms, "predvars"))) {
    units <- stats::na.omit(stats::setNames(time_units_of(data), colnames(data)))
    converted <- Map(
      lapply(rlang::set_names(names(units)), as.symbol),
      units,
      f = function(x, unit) {
        if (unit == 1) {
          bquote(if (inherits(.(x), "Date")) .POSIXct(unclass(.(x)) * 86400, "UTC") else .(x))
        } else {
          bquote(if (inherits(.(x), "POSIXt")) .Date(as.double(.(x)) / 86400) else .(x))
        }
      }
    )
    attr(fitted$preproc$terms, "predvars") <- do.call(
      substitute,
      list(attr(terms, "predvars"), converted)
    )
  }
  fitted
}

#' @exportS3Method generics::fit
fit.bag_mlp <- fit.mlp

# tune asks this which rows of a grid need a fit. It asks for every engine of mlp(). The largest
# `epochs` carries the other values with it, so that its fit keeps the weights of those alone.
#' @exportS3Method generics::min_grid
min_grid.mlp <- function(x, grid, ...) {
  if (!identical(x$engine, "kerasfleet")) {
    return(NextMethod())
  }
  check_tidymodels("tune")
  fits <- tune::fit_max_value(x, grid, ...)
  tuned <- tune::tune_args(x)
  for (id in intersect(tuned$id[tuned$name == "epochs"], names(grid))) {
    attr(fits[[id]], "submodels") <- unique(grid[[id]])
  }
  fits
}

#' @rawNamespace S3method(parsnip::multi_predict, "_kerasfleet_mlp")
multi_predict._kerasfleet_mlp <- function(object, new_data, type = NULL, epochs = NULL, ...) {
  check_no_dots(rlang::enexprs(...))
  fit <- as_mlp_fit(object$fit)
  type <- as_prediction_type(type, fit, raw_ok = FALSE)
  epochs <- sort(unique(as_counts(epochs %||% fit$epochs, arg = "epochs")))
  x <- mlp_inputs(fit, parsnip::prepare_data(object, new_data))
  call <- rlang::current_env()
  each <- lapply(epochs, function(epoch) {
    found <- as_predictions(mlp_outputs(fit, x, epoch, call), fit, type)
    if (is.data.frame(found)) {
      names(found) <- paste0(".pred_", names(found))
    } else {
      found <- rlang::set_names(list(found), if (type == "class") ".pred_class" else ".pred")
    }
    vctrs::new_data_frame(c(list(epochs = rep(epoch, nrow(x))), found))
  })
  all <- tibble::as_tibble(vctrs::vec_rbind(!!!each))
  of_row <- lapply(seq_len(nrow(x)), seq, by = nrow(x), length.out = length(epochs))
  tibble::tibble(.pred = vctrs::vec_chop(all, indices = of_row))
}
