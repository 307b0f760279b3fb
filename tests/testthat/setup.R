# Whether this advice is due depends on the machine's speed. test-with_fleet.R has its test.
assign("shown_notices", "cold_starts", asNamespace("kerasfleet")$the)
