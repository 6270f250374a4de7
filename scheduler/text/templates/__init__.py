"""Chat templates. Many leave out, in silence, the parts of a conversation that their authors did not foresee."""
