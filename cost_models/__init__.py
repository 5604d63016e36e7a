"""The one analytical model of time and memory that every pass decides with."""
