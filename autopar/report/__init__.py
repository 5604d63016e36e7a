"""What users read about a plan or a compiled program: `explain()`, the dumps and one self-contained HTML page."""
