"""Running the layers of torch models on ffnkit."""
