"""`python -m autopar` is the `autopar` command."""

from autopar.cli import app

if __name__ == "__main__":
    app(prog_name="autopar")
