"""Text and HTML from a run record. It decides nothing, and imports no torch."""
