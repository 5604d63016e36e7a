"""From an unmodified `nn.Module` and one call's arguments to a program."""
