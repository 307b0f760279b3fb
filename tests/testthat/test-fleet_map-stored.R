only_on("jax")

test_in_full("a stored result is used until something behind it has changed, which is named", {
  expect_script({
    squash <- sqrt
    steps <- list(\(x) 1, \(x) 2)
    steps[[3]] <- steps[[1]]
    format.mine <- function(x, ...) "one"
    attach(list(attached = 1), name = "mine")
    dir.create("images")
    writeLines("1", "data.csv")
    writeLines("1", "images/first")
    settings <- list(rate = 1)
    work <- function(path) {
      cat("ran\n", file = "ran", append = TRUE)
      list(
        c(squash(100), steps[[3]](1), attached, settings$rate, getOption("my.rate", 0)),
        c(format(structure(1, class = "mine")), Sys.getenv("MY_RATE"), readLines(path)),
        c(dir("images"), file.exists("override"), colnames(stats::model.matrix(~Species, iris)))
      )
    }
    item <- "data.csv"
    seed <- 1
    run <- function() {
      unlink("ran")
      heard <- hearing(fleet_map(item, work, checkpoint = "kept", seed = seed))
      has_run <- file.exists("ran")
      expect_identical(heard$value[[1]], work(item))
      list(has_run = has_run, said = toString(heard$said))
    }
    expect_true(run()$has_run)
    for (change in alist(
      unused <- 1,
      options(unnamed.option = 1),
      Sys.setenv(UNNAMED = 1),
      writeLines("1", "data.csv"),
      work <- compiler::cmpfun(work),
      steps[[2]] <- eval(parse(text = "\\(x) # A comment.\n 2", keep.source = TRUE))
    )) {
      eval(change)
      expect_false(run()$has_run, label = deparse1(change))
    }
    changes <- alist(
      "`squash`" = squash <- log10,
      "`steps`" = steps[[3]] <- steps[[2]],
      "`format.mine`" = format.mine <- function(x, ...) "two",
      "`attached`" = assign("attached", 2, "mine"),
      "`settings`" = settings$rate <- 1 + 2^-52,
      "the option `my.rate`" = options(my.rate = 2),
      "the option `contrasts`" = options(contrasts = c("contr.sum", "contr.poly")),
      "the environment variable `MY_RATE`" = Sys.setenv(MY_RATE = 2),
      "the file data.csv" = writeLines("2", "data.csv"),
      "the folder images/" = file.create("images/second"),
      "the file override" = file.create("override"),
      "the item" = item <- "./data.csv",
      "`seed`" = seed <- 2
    )
    for (name in names(changes)) {
      eval(changes[[name]])
      result <- run()
      expect_true(result$has_run, label = name)
      expect_match(result$said, paste0("has changed: ", name, "."), fixed = TRUE)
    }
    expect_false(run()$has_run)
  })
})

test_in_full("an input file counts however its path was made and whatever has read it", {
  expect_script({
    dir.create("out")
    for (i in 1:5) {
      writeLines("1", sprintf("fold%d.txt", i))
    }
    readers <- list(
      readLines,
      \(path) scan(normalizePath(path), "", quiet = TRUE),
      \(path) reticulate::import("pathlib")$Path(path)$read_text(),
      \(path) readLines(Sys.glob(sub("txt", "*", path))),
      \(path) from_setup
    )
    setup <- \() list(from_setup = readLines(paste0("fold", 5, ".txt")))
    work <- function(i) {
      cat(i, "\n", file = file.path("out", "ran"), append = TRUE)
      saveRDS(Sys.time(), scratch <- sprintf("out/%d.rds", i))
      readRDS(scratch)
      trimws(readers[[i]](sprintf("fold%d.txt", i)))
    }
    ran <- function() {
      unlink("out/ran")
      heard <- hearing(fleet_map(1:5, work, checkpoint = "out/kept", .setup = setup))
      expect_identical(
        unlist(heard$value),
        vapply(sprintf("fold%d.txt", 1:5), readLines, "", USE.NAMES = FALSE)
      )
      if (file.exists("out/ran")) scan("out/ran", quiet = TRUE)
    }
    expect_equal(ran(), 1:5)
    expect_null(ran())
    for (i in 1:4) {
      writeLines("2", sprintf("fold%d.txt", i))
    }
    expect_equal(ran(), 1:4)
    writeLines("2", "fold5.txt")
    expect_equal(ran(), 1:5)
    expect_null(ran())
  })
})

test_that("what one item writes makes no other item's result stale", {
  expect_script({
    dir.create("models")
    work <- function(i) {
      if (i == 2) {
        saveRDS(i, file.path("models", i))
      }
      if (i != 1) {
        cat(i, file = "notes.log", append = TRUE)
      }
      Sys.time()
    }
    file.create("notes.log")
    run <- \() suppressMessages(fleet_map(1:3, work, checkpoint = "kept"))
    expect_identical(run(), run())
  })
})

test_that("a package that has changed version is named", {
  use_keras()
  versions <- c(cli = "0.1", rlang = format(utils::packageVersion("rlang")), "jax (Python)" = "0.2")
  expect_match(toString(changed_versions(versions)), "^cli from 0.1 to [0-9.]+, jax .* from 0.2 to")
  expect_length(changed_versions(loaded_versions()), 0)
})

test_in_full("a new row runs alone, outputs are not compared, and an input edited meanwhile is", {
  expect_script({
    dir.create("out")
    file.create("ran")
    writeLines("1", "input")
    work <- function(row) {
      cat(row$units, "\n", file = "ran", append = TRUE)
      saveRDS(row, file.path("out", row$units))
      value <- readLines("input")
      if (row$units == 5 && value == "1") {
        writeLines("2", "input")
      } # This stands for the user.
      value
    }
    run <- function(units) {
      grid <- data.frame(units, kind = "a")
      rows <- split(grid, seq_len(nrow(grid)))
      before <- length(readLines("ran"))
      value <- unlist(suppressMessages(fleet_map(rows, work, checkpoint = "out/kept", seed = 1)))
      list(ran = length(readLines("ran")) - before, value = unname(value))
    }
    expect_identical(run(c(1, 2))$ran, 2L)
    writeLines("summary", "out/summary.txt")
    expect_identical(run(c(1, 2, 3))$ran, 1L)
    expect_identical(run(c(1, 2, 3, 5)), list(ran = 1L, value = rep("1", 4)))
    expect_identical(run(c(1, 2, 3, 5)), list(ran = 4L, value = rep("2", 4)))
  })
})

test_that("results that another user could have written are refused", {
  expect_script({
    Sys.umask("000")
    run <- function() suppressMessages(fleet_map(1, identity, checkpoint = "kept"))
    run()
    stored <- dir("kept", full.names = TRUE)
    expect_identical(format(file.mode(c("kept", stored))), c("700", "600"))
    for (path in c("kept", stored)) {
      Sys.chmod(path, "707")
      expect_error(run(), "Another user can write", class = "kerasfleet_error_checkpoint")
      Sys.chmod(path, "700")
    }
    expect_identical(run(), list(1))

    # The session listens on nothing, and the runners' files are in a folder of the user's alone.
    session <- Sys.getpid()
    look <- function(i) {
      list(ps::ps_connections(ps::ps_handle(session))$laddr, format(file.mode(dirname(tempdir()))))
    }
    seen <- fleet_map(1, look)[[1]]
    expect_true(all(seen[[1]] %in% c("", NA)))
    expect_identical(seen[[2]], "700")
  })
})

# A folder with a private copy of a fixture. The backend names a result, and these were made on JAX.
local_stored <- function(name, frame = parent.frame()) {
  folder <- withr::local_tempdir(.local_envir = frame)
  # The files are in an archive, since their names are too long for a package.
  utils::unzip(test_path("fixtures", paste0(name, ".zip")), exdir = folder)
  Sys.chmod(dir(folder, full.names = TRUE, recursive = TRUE, include.dirs = TRUE), "700")
  folder
}

test_that("stored results of format 1 open whole, and are used only where they must be right", {
  skip_if_not_installed("globals")
  expect_script(packages = c("keras3", "kerasfleet"), folder = local_stored("format-1-map"), {
    unit <- "cm"
    measure <- function(i) data.frame(size = i * 2, unit = factor(unit))
    run <- function() hearing(fleet_map(1:2, measure, checkpoint = "format-1-map", seed = 1))
    heard <- run()
    expect_match(heard$said, "results of 2 of this call's 2 items")
    expect_identical(heard$value, lapply(1:2, measure))

    build <- function(i) {
      model <- keras_model_sequential(2) |> layer_dense(1, kernel_initializer = "ones")
      compile(model, "sgd", function(y, pred) op_abs(y - pred) * 3)
      list(score = i, model = model)
    }
    heard <- hearing(fleet_map(7, build, checkpoint = "format-1-map", seed = 1))
    expect_match(heard$said, "results of 1 of this call's 1 items")
    expect_equal(evaluate(heard$value[[1]]$model, matrix(1, 1, 2), 0, verbose = 0)$loss, 6)
    expect_true(is.function(heard$value[[1]]$model))

    options(na.action = "na.fail")
    expect_match(run()$said, "0 of this call's 2 items.*perhaps the option `na.action`")
  })
})

test_that("format 1 is not trusted where its hash could be that of other code", {
  skip_if_not_installed("globals")
  one <- \() 1
  two <- \() 2
  both <- \() one() + two()
  expect_identical(format_1_hash(list(one, two, one)), NA)
  expect_identical(format_1_hash(list(sqrt)), NA)
  expect_type(format_1_hash(\() both() + one()), "character")
})

test_that("stored results of format 2 open whole", {
  expect_script(packages = c("keras3", "kerasfleet"), folder = local_stored("format-2-map"), {
    unit <- "cm"
    build <- function(i) {
      model <- keras_model_sequential(2) |> layer_dense(1, kernel_initializer = "ones")
      compile(model, "sgd", function(y, pred) op_abs(y - pred) * i)
      list(table = data.frame(size = i * 2, unit = factor(unit)), model = model)
    }
    heard <- hearing(fleet_map(3, build, checkpoint = "format-2-map", seed = 1))
    expect_match(heard$said, "results of 1 of this call's 1 items")
    expect_identical(heard$value[[1]]$table, data.frame(size = 6, unit = factor("cm")))
    expect_equal(evaluate(heard$value[[1]]$model, matrix(1, 1, 2), 0, verbose = 0)$loss, 6)
  })
})
