"""`phalanx plan`: what `serve` would make of a model, from its config alone. It joins the code of both services."""
