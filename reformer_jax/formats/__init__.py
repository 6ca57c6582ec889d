"""Users' files. `joining` makes scenes of what `readers` find in them, with the tools in `parsing`."""
