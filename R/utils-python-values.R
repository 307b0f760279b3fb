# Arguments that come as Python objects, which fit() takes as readily as R's own.

is_python_sequence <- function(x) {
  inherits(x, paste0("python.builtin.", c("list", "tuple", "range")))
}

# A Python sequence as an R list. Its items are not converted, so that arrays keep their types.
python_items <- function(x) {
  lapply(seq_len(reticulate::py_len(x)) - 1L, function(i) {
    item <- reticulate::py_get_item(x, i)
    if (!inherits(item, "python.builtin.NoneType")) item
  })
}

# A Python number, string or container as R's. Anything else is left as it is.
from_python <- function(x) {
  if (!inherits(x, "python.builtin.object")) {
    return(x)
  }
  if (is_python_sequence(x)) {
    return(python_items(x))
  }
  if (reticulate::py_has_attr(x, "numpy")) {
    x <- x$numpy()
  }
  value <- reticulate::py_to_r(x)
  if (is.array(value)) as.vector(value) else value
}
