"""One loop, an objective for each stage, and everything that lets a run be killed and resumed."""
