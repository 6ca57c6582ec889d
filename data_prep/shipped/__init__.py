"""The recipe of the shipped model. Its card, reformer_jax/pretrained/README.md, says what it needs."""
