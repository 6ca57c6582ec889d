"""What a run decides before anything compiles."""
