"""One prediction for a person to read. `selection` chooses, `layout` places, and `svg` and `page` draw."""
