"""This package measures the accuracy of scores, and presents it in tables, plots and reports."""
