"""`score`: saved results against references, and the error analysis.

`reading` pairs the images, `systems` scores each set of results, `sections` and `cards` say what the page holds,
and `analysis` is what the user calls and gets.
"""
