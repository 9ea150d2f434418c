"""The neural countermeasure: its layers and their training, which need PyTorch, and its use, which does not."""
