"""The program that capture builds, the passes rewrite and the runtime emits."""
