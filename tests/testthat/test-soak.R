# `make soak` sets KERASFLEET_SOAK to many more seeds than these: one worker, two, and a launcher.
seeds <- eval(str2lang(Sys.getenv("KERASFLEET_SOAK", "sampled(c(1, 4, 22), 1 + 2 * on_jax())")))
unbroken <- list()
struck <- NULL

for (seed in seeds) {
  test_that(sprintf("soak run %d ends as an unbroken fit does, and leaves nothing", seed), {
    skip_on_cran()
    skip_on_os(c("windows", "mac"))
    plan <- soak_faults(seed)
    size <- as.character(plan$size)
    unbroken[[size]] <<- unbroken[[size]] %||% soak_run(plan$size)$results

    run <- soak_run(plan$size, plan$faults, plan$bad_steps, plan$is_far)
    struck <<- rbind(struck, do.call(rbind, lapply(run$faults, as.data.frame)))
    expect_gt(length(run$faults), 0)
    expect_identical(run$results, unbroken[[size]], info = deparse1(plan))
    expect_length(run$left, 0)
  })
}

if (nzchar(Sys.getenv("KERASFLEET_SOAK"))) {
  print(stats::addmargins(table(struck$moment, struck$kind)))
}
