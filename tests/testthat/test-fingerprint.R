# What a stored result of fleet_map() is known by, for one value.
text_checksum <- function(value) {
  capture <- capture_code(list(.f = value))
  digest_of(describe_variables(captured_variables(capture), new.env()))
}

test_that("a loss's fingerprint ignores its layout, its locals and what it counts", {
  described <- function(text, ...) {
    fingerprint(eval(
      parse(text = text, keep.source = TRUE),
      list2env(list(...), NULL, baseenv())
    ))
  }
  code <- "function(y) { n <<- n + 1; e <- y[, 1]; helper(e) * flags$k }"
  first <- described(code, n = 0, e = 1, helper = \(x) x, flags = list(k = 1, epochs = 1))
  spaced <- gsub(";", " # a comment\n", code)
  expect_identical(
    described(spaced, n = 5, e = 2, helper = \(x) x, flags = list(k = 1, epochs = 2)),
    first
  )
  expect_false(identical(described(code, helper = \(x) -x, flags = list(k = 1)), first))
  expect_false(identical(described(code, helper = \(x) x, flags = list(k = 2)), first))
})

test_that("a loss's fingerprint has an outer variable whose name is also used inside", {
  uses_outer <- function(text) {
    described <- lapply(1:2, \(k) fingerprint(eval(str2lang(text), list(k = k), baseenv())))
    !identical(described[[1]], described[[2]])
  }
  expect_true(uses_outer("function(y) k * sapply(y, function(k) k)"))
  expect_true(uses_outer("function(y) { twice <- function() k <- 2; y * k }"))
  expect_true(uses_outer("function(y) { k <- k / 2; y * k }"))
  expect_true(uses_outer("function(y) { k[2] <- 1; y[, 1] * k }"))
  expect_true(uses_outer("function(y) { if (anyNA(y)) k <- 0; y * k }"))
  expect_true(uses_outer("function(y) { y$by <- k; y }"))
  expect_true(uses_outer("function(y, by = k) y * by"))
  expect_false(uses_outer("function(y) { if (anyNA(y)) k <- 0 else k <- 1; y * k }"))
  expect_false(uses_outer("function(y) { k <- 3; sapply(y, function(i) i * k) }"))
  expect_false(uses_outer("function(y) { for (k in 1:2) y <- y * k; y$k }"))
  expect_false(uses_outer("function(y) { c(k, m) %<-% y; k }"))
})

test_that("a result is known by the code and the variables behind it", {
  with_y <- function(y) {
    function(i) {
      loss <- \(y, pred) y - pred
      loss(y, i)
    }
  }
  expect_identical(text_checksum(with_y(1)), text_checksum(with_y(1)))
  expect_false(text_checksum(with_y(1)) == text_checksum(with_y(2)))
  expect_false(text_checksum(with_y(log)) == text_checksum(with_y(sqrt)))
  expect_false(text_checksum(log) == text_checksum(sqrt))
  expect_false(text_checksum(\(i) i + 1) == text_checksum(\(i) i + 2))
})

test_that("a result's description tells apart values that differ in any way", {
  counting <- function(n) function() n <<- n + 1
  reading <- function(flags) function() flags$k
  large <- as.double(1:1e5)
  values <- c(
    list(1, 1L, "1", 1 + 2^-52, c(a = 1), matrix(1), factor(1), NULL, large, replace(large, 2, 0)),
    list(list(1), list(a = 1), list(b = 1), list(list(1), 1), list(list(1, 1)), data.frame(a = 1)),
    list(rlang::env(emptyenv(), a = 1), rlang::env(emptyenv(), a = 2), quote(a), quote(b), y ~ x),
    lapply(1:2, counting),
    lapply(1:2, \(other) reading(list(k = 1, other = other))),
    lapply(1:2, \(k) Reduce(\(inner, i) list(inner), 1:20, k)),
    list(list(counting, reading, counting), list(counting, reading, reading))
  )
  expect_length(unique(vapply(values, text_checksum, "")), length(values))
  expect_identical(text_checksum(counting(1:3)), text_checksum(counting(c(1L, 2L, 3L))))
})

test_that("the search finds all that a function needs in another process", {
  found <- function(fn) {
    Filter(\(name) !exists(name, baseenv()), outer_names(outer_variables(code_of(fn))))
  }
  expect_setequal(found(\(x) label(x[[k]])[2] <- v), c("label", "label<-", "k", "v"))
  expect_setequal(found(\() total <<- 0), "total")
  expect_setequal(found(\() ..2), "...")
  expect_setequal(found(\(...) a %then% stats::sd(b$c, ..1)), c("%then%", "a", "b"))
  expect_setequal(
    found(\() {
      while (more()) {
        repeat {
          if (done) break
        }
      }
    }),
    c("more", "done")
  )
})
