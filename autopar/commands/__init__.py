"""The subcommands of `autopar`, one to a file."""
