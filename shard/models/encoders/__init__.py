"""Models in which every token sees its whole sequence. They make embeddings and scores, and no text."""
