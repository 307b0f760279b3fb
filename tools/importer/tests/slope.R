stopifnot(abs(importer:::slope(-1:1, c(-3, 0, 3)) - 3) < 1e-3)
