"""Functions from a program to a program. `order` lists them; none needs a process group."""
