"""Packed data sets, and what training makes of them."""
