"""OpenAI's embeddings, and the routes that score and rerank."""
