"""The session's end of a launcher: a command of the user's that starts Python on a far machine."""
