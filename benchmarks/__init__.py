"""Scripts that measure autopar. They are not installed with it."""
