"""`phalanx doctor`: whether this machine can serve, and what to do if not."""
