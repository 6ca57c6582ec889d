"""The network. It knows arrays only: nothing of files, training or text."""
