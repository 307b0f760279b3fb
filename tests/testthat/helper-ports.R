# Free ports that are reserved until `frame` ends, since several test suites may run at once. A
# port must stay free for the program under test, so it is reserved by holding the one above it.
# All are below the range from which the system picks ports for outgoing connections.
local_ports <- function(count, frame = parent.frame()) {
  ports <- NULL
  for (port in seq(15000L, 19998L, by = 2L)) {
    if (hold_port(port + 1L, frame) && is_free_port(port)) {
      ports <- c(ports, port)
    }
    if (length(ports) == count) {
      return(ports)
    }
  }
  stop("Too few ports are free.")
}

# Listens on `port` until `frame` ends, and returns whether it could.
hold_port <- function(port, frame) {
  socket <- try(suppressWarnings(serverSocket(port)), silent = TRUE)
  is_held <- inherits(socket, "connection")
  if (is_held) {
    withr::defer(close(socket), frame)
  }
  is_held
}

is_free_port <- function(port) hold_port(port, environment())
