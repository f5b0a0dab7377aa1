"""How much memory a rank needs, and the engine and batch sizes that fit."""
