# Random programs that read and change an R session, for comparing other processes with it.

# Ways to change the session. In each, `k` stands for a number from 1 to 3.
session_changes <- alist(
  options(contrasts = c(c("contr.sum", "contr.helmert", "contr.SAS")[k], "contr.poly")),
  options(my.rate = if (k > 1) k),
  options(OutDec = c(".", ",", ",")[k], digits = k + 2),
  options(my.step = function(x) x * weight + k),
  if (k > 1) Sys.setenv(MY_RATE = k) else Sys.unsetenv("MY_RATE"),
  library(c("tools", "splines", "parallel")[k], character.only = TRUE),
  if ("package:tools" %in% search()) detach("package:tools"),
  format.mine <<- function(x, ...) k * weight,
  .S3method("toString", "mine", function(x, ...) k + weight),
  Ops.mine <<- function(e1, e2) paste("operator", k),
  weight <<- k + 10,
  assign("count", k, store),
  assign(paste0("field", k), 1, store),
  counter(k),
  assign("left", k, globalenv()),
  setwd(file.path(root, letters[k])),
  Sys.setlocale("LC_CTYPE", c("C", "C.UTF-8", "C")[k])
)

session_readings <- alist(
  colnames(stats::model.matrix(~Species, iris)),
  c(getOption("my.rate"), format(pi)),
  getOption("my.step", identity)(2),
  Sys.getenv("MY_RATE", "unset"),
  setdiff(.packages(), "kerasfleet"),
  format(structure(1, class = "mine")),
  toString(structure(1, class = "mine")),
  unclass(structure(1, class = "mine") + 1),
  c(weight, counter(0), if (exists("left")) left),
  as.list(store, sorted = TRUE),
  basename(getwd()),
  nchar(rawToChar(as.raw(c(0xc3, 0xa4))))
)

random_changes <- function(count) {
  lapply(sample(session_changes, count, replace = TRUE), function(change) {
    do.call(substitute, list(change, list(k = sample(3, 1))))
  })
}

# Gives the global environment the variables of the programs, and changes the session at random.
randomise_session <- function() {
  if (is.null(globalenv()$root)) {
    lapply(letters[1:3], dir.create)
    eval(
      envir = globalenv(),
      quote({
        root <- getwd()
        weight <- 1
        store <- new.env()
        counter <- local({
          total <- 0
          function(more) total <<- total + more
        })
      })
    )
  }
  for (change in random_changes(8)) {
    as.function(list(change), globalenv())()
  }
}

# A function that reads the whole session, changes it, and reads it again.
random_program <- function() {
  read <- as.call(c(quote(list), session_readings))
  changes <- random_changes(sample(0:3, 1))
  as.function(
    c(
      alist(... = ),
      bquote(splice = TRUE, {
        before <- .(read)
        ..(changes)
        list(before, .(read))
      })
    ),
    globalenv()
  )
}

# Evaluates `code` in a fork, which starts from this session's state and leaves it as it is.
in_fork <- function(code) {
  job <- parallel::mcparallel(list(code), mc.set.seed = FALSE)
  parallel::mccollect(job, wait = FALSE, timeout = 60)[[1]][[1]]
}
