"""Training text that needs no download: the language reference behind Python's `help()`."""

from pydoc_data.topics import topics


def load_pydoc_text() -> str:
    """Return about half a megabyte of English prose and code."""
    # Some sections are filed under several topics.
    return "\n".join(dict.fromkeys(topics.values()))
