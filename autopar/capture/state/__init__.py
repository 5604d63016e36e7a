"""The Python state that a traced call reads and writes: watch it, guard the reads and repeat the writes."""
