"""`report.html`: a self-contained page with training curves, precision and recall, and error analysis."""
