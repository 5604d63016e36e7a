"""What the program's own compute ops compute."""
