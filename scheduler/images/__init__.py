"""From an image's URL or bytes to the tokens and pixels that the engine takes."""
