"""Runs the GPU checks within a time limit, for scripts/test-gpu and for the stages of a bundle.

The runner imports only the standard library, so it can report on a machine whose packages or driver are broken.
`probe.py` and `recorder.py` are the exceptions, and run in its children.
"""
