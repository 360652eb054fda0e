"""Fine-tunes a model on the corrections made at a site."""
