"""One file per command of the `autopar` program."""
