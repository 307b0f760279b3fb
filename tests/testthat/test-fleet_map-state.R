only_on("jax")

# What reaches the processes of fleet_map() and the loaders, and what does not stay there.

program_seeds <- eval(str2lang(Sys.getenv(
  "KERASFLEET_PROGRAMS",
  if (is_sample()) "1:3" else "1:12"
)))

test_that("random items give what lapply() gives from the session's state", {
  for (seeds in split(program_seeds, (seq_along(program_seeds) - 1) %/% 12)) {
    expect_script({
      for (seed in !!seeds) {
        set.seed(seed)
        randomise_session()
        programs <- replicate(10, random_program())
        expected <- lapply(programs, \(program) in_fork(program()))
        expect_length(unlist(expected, recursive = FALSE), 20)
        expect_identical(fleet_map(programs, \(program) program()), expected, label = seed)
      }
    })
  }
})

test_in_full("random batches are those of the session, whatever a kept loader has done before", {
  for (seeds in split(program_seeds, (seq_along(program_seeds) - 1) %/% 12)) {
    expect_script({
      local_fleet(globalenv())
      pass <- function(program, workers) {
        fn <- function(i, epoch) list(as.integer(serialize(deparse(program()), NULL, version = 2)))
        local_loaders(fn, n = 3, workers = workers)()
      }
      for (seed in !!seeds) {
        set.seed(seed)
        randomise_session()
        for (program in replicate(3, random_program())) {
          expected <- in_fork(pass(program, 0))
          expect_length(expected, 3)
          expect_identical(pass(program, 1), expected, label = seed)
        }
      }
    })
  }
})

test_in_full("a package that an item loads keeps its own options, and the item's are undone", {
  skip_if_not_installed("globals")
  skip_if_not_installed("tibble")
  expect_script({
    look <- function(i) {
      before <- getOption("mine")
      options(mine = i)
      loadNamespace("globals")
      list(before, !is.null(getOption("globals.debug.indent")))
    }
    expect_false(isNamespaceLoaded("globals"))
    expect_identical(fleet_map(1:3, look), rep(list(list(NULL, TRUE)), 3))

    # The methods of a package that is loaded, and not attached, apply to an object from a file.
    saveRDS(tibble::tibble(a = 1:2), "table.rds")
    first_column <- function(i) class(readRDS("table.rds")[, 1])
    expect_identical(fleet_map(1, first_column), lapply(1, first_column))
  })
})

test_in_full("`.setup` runs once in each process, and its variables are seen by every function", {
  expect_script({
    log <- file("unsendable", "w")
    scale <- 100
    helper <- function() c(scale, summary(log)$description)
    setup <- function() {
      cat(Sys.getpid(), "\n", file = "setups", append = TRUE)
      options(from.setup = TRUE)
      list(log = file("own", "w"), scale = 2, drawn = stats::runif(1))
    }
    look <- function(i) list(helper(), getOption("from.setup"), drawn, scale <<- 7)
    results <- fleet_map(1:4, look, devices = 2, seed = 1, .setup = setup)
    expect_length(unique(results), 1)
    expect_identical(results[[1]][1:2], list(c("2", "own"), TRUE))
    expect_identical(as.vector(table(readLines("setups"))), c(1L, 1L))

    unlink("setups")
    batches <- lapply(c(0, 2), function(workers) {
      fn <- function(i, epoch) list(c(as.numeric(helper()[[1]]), drawn, i))
      draw <- local_loaders(fn, n = 4, workers = workers, setup = setup)
      c(draw(1), draw(2))
    })
    expect_identical(batches[[2]], batches[[1]])
    expect_identical(batches[[1]][[1]][[1]][[1]], 2)
    expect_identical(as.vector(table(readLines("setups"))), c(1L, 1L, 1L))
    expect_identical(c(scale, exists("drawn")), c(100, FALSE))

    failing <- function() stop("no database")
    error <- expect_error(
      fleet_map(1:3, identity, .setup = failing),
      class = "kerasfleet_error_setup"
    )
    expect_match(conditionMessage(error), "no database")
  })
})

test_in_full("a variable that was not sent is named, with the ways out, and never seems absent", {
  expect_script({
    refused <- function(code, text) expect_error(code, text, class = "kerasfleet_error_variable")
    threshold <- 3
    by_name <- function(i) tryCatch(get("threshold"), error = function(error) 0)
    refused(fleet_map(1:2, by_name), "`threshold` was not sent.*`.globals`.*`.setup`")
    expect_identical(fleet_map(1, by_name, .globals = "threshold"), list(3))
    in_function <- function(...) {
      width <- 2
      fleet_map(1, \(i) get0("width"), ...)
    }
    refused(in_function(), "`width` was not sent")
    expect_identical(in_function(.globals = "width"), list(2))

    model <- reticulate::tuple(1)
    store <- list2env(list(inner = model))
    refused(fleet_map(1, \(i) length(model)), "`model` holds a Python object.*`.setup`")
    refused(fleet_map(1, \(i) store$inner), "`store` holds a Python object in its field `inner`")

    # A column, or a function, that has the name of such a variable is no use of it.
    runs <- data.frame(model = c("a", "b"), score = 1:2)
    file <- file("log", "w")
    mean <- 5
    pick <- function(name) {
      close(file("other", "w"))
      sapply(subset(runs, model == name)["score"], "mean")
    }
    expect_identical(fleet_map(c("a", "b"), pick), lapply(c("a", "b"), pick))
  })
})

test_that("what an item prints is passed on when it ends, or logged as it comes", {
  expect_script({
    talk <- function(i) {
      cat("first", i, "\n")
      system("echo from a program")
      message("note ", i)
      if (is.character(i)) {
        wait_until(\() "note logged" %in% readLines("logs/item-1.log", warn = FALSE), 20)
      }
      sink("left open")
      i
    }
    printed <- utils::capture.output(heard <- hearing(fleet_map(1:2, talk)))
    expect_identical(printed, c("first 1 ", "from a program", "first 2 ", "from a program"))
    expect_identical(unname(heard$said), c("note 1\n", "note 2\n"))

    dir.create("logs")
    file.create("logs/item-1.log")
    expect_output(heard <- hearing(fleet_map("logged", talk, .logs = "logs")), NA)
    expect_identical(heard$value, list("logged"))
    expect_identical(
      readLines("logs/item-1.log"),
      c("first logged ", "from a program", "note logged")
    )
    fleet_map(1, .logs = "order", \(i) {
      for (k in 1:50) {
        cat(k, "\n", file = getConnection(1 + k %% 2))
      }
    })
    expect_identical(readLines("order/item-1.log"), paste(1:50, ""))

    heard <- hearing(fleet_map(data.frame(a = 1:2, b = 3:4), sum))
    expect_identical(heard$value, list(a = 3L, b = 7L))
    expect_match(heard$said[["kerasfleet_message_columns"]], "its items are its columns")
  })
})
