"""Caption scores and scene-graph recall, equal to the official scorers' and times 100."""
