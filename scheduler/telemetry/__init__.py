"""Logs, metrics, traces, /status and crash reports."""
