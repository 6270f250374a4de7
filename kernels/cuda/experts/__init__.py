"""Routing, and the products of experts."""
