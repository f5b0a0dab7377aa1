"""Using a trained model as it was trained: its files, its prompts and its results."""
