library(testthat)
library(kerasfleet)

test_check("kerasfleet")
