"""Stored results, their statistics, and the reports and exports that are made of them."""
