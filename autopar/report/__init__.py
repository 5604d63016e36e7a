"""One self-contained HTML page about a plan or a compiled program."""

from autopar.report.pages import write_plan_report, write_program_report

__all__ = ["write_plan_report", "write_program_report"]
