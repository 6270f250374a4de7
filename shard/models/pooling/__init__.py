"""From the last hidden states of a text to one vector or score."""
