"""The five pretrained networks, and their weights."""
