"""The process that holds a rank's weights and device."""
