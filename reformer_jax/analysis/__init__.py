"""`score`: `pairing` reads the images, `systems` scores them, and `sections` and `cards` fill the `page`."""
