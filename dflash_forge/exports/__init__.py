"""What export writes: a folder, a GGUF file, a card."""
