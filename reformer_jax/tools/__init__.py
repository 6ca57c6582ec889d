"""Jobs built on training or inference."""
