test_that("values stay at their epochs when some have none", {
  logs <- list(list(loss = 3), list(loss = 2, val_loss = 5))
  frame <- as.data.frame(new_history(list(epochs = 4), c(2, 3), logs))
  expect_equal(frame$value, c(NA, 3, 2, NA, NA, NA, 5, NA))
  expect_equal(as.character(frame$data), rep(c("training", "validation"), each = 4))
})

test_that("the report of a fit that never began can be shown", {
  report <- new_report(list(status = "interrupted"))
  expect_output(print(report), "interrupted\nSteps: +0")
  expect_output(print(report$history), "No epoch")
  expect_equal(nrow(as.data.frame(report$history)), 0)
  expect_equal(fit_report(report$history)$status, "interrupted")
  withr::local_pdf(NULL)
  expect_null(plot(report$history))
  expect_identical(plot(report), report)
})

test_that("only a history of this package has a report", {
  expect_error(fit_report(list()), class = "kerasfleet_error_argument")
})
