# How another R process gets the Python that this session has, or would get.

# The Python that this session has started, or was told to use. NULL leaves it to reticulate.
chosen_python <- function() {
  if (reticulate::py_available()) {
    return(reticulate::py_config()$python)
  }
  if (!nzchar(Sys.getenv("RETICULATE_PYTHON"))) {
    get0(".globals", asNamespace("reticulate"))$required_python_version
  }
}

keras_package <- function() {
  if (isNamespaceLoaded("keras") && !isNamespaceLoaded("keras3")) "keras" else "keras3"
}

# The session's Keras package, and all that it has asked reticulate to provide.
python_wishes <- function(keras = keras_package()) {
  list(
    keras = keras,
    has_keras = isNamespaceLoaded(keras),
    requirements = reticulate::py_require()[c("packages", "python_version", "exclude_newer")]
  )
}

# Call this before Python starts. As it loads, keras3 replaces every requirement on TensorFlow or
# JAX, so the session's requirements come on the same side of that as they did in the session.
follow_python_wishes <- function(wishes) {
  if (wishes$has_keras) {
    loadNamespace(wishes$keras)
  }
  if (!nzchar(Sys.getenv("RETICULATE_PYTHON"))) {
    requirements <- Filter(length, wishes$requirements)
    do.call(reticulate::py_require, c(requirements, action = "set"), envir = globalenv())
  }
}
