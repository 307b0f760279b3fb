# The versions of the packages that an item of fleet_map() ran with, and which have changed since.

python_packages <- c("jax", "keras", "keras_hub", "numpy", "tensorflow", "tf_keras")

# The versions of the packages that this process has loaded. Those of Python have it in their names.
loaded_versions <- function() {
  of_r <- vapply(rlang::set_names(loadedNamespaces()), \(name) getNamespaceVersion(name)[[1]], "")
  modules <- if (has_python()) reticulate::import("sys", convert = FALSE)$modules
  is_loaded <- \(name) has_python() && !is.null(reticulate::py_to_r(modules$get(name)))
  c(of_r, python_versions(Filter(is_loaded, python_packages)))
}

python_versions <- function(modules) {
  if (length(modules)) {
    versions <- import_core("kerasfleet.system.importing")$installed_versions(as.list(modules))
    rlang::set_names(as.character(versions), sprintf("%s (Python)", modules))
  }
}

# For each of the named `versions` that is no longer the installed one, a text that says so.
changed_versions <- function(versions) {
  versions <- versions[!duplicated(paste(names(versions), versions))]
  is_python <- endsWith(c(names(versions), character()), " (Python)")
  of_r <- function(name) suppressWarnings(utils::packageDescription(name, fields = "Version"))
  now <- c(
    unlist(lapply(rlang::set_names(c(names(versions)[!is_python], character())), of_r)),
    python_versions(unique(sub(" .*", "", names(versions)[is_python])))
  )[names(versions)]
  is_other <- !is.na(now) & now != versions
  sprintf("%s from %s to %s", names(versions), versions, now)[is_other]
}
