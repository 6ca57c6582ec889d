"""Predictions for people to read: a few lines of text, a PNG, or an HTML page.

`selection` chooses what to show, `figure` lays it out as `shapes`, and `png` and `page` draw those.
`analysis_page` is the error analysis, made of `tables` and `charts`.
"""
