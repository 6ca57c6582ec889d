"""A recipe for each public data set: `python -m data_prep.NAME OUT DOWNLOADS`. See docs/reproducing.md."""
