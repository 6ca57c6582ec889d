"""Using a trained model: predictions, explanations and scores."""
