"""The two formats of batch files, and the file that holds their results."""
