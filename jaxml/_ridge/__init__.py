"""Ridge systems that survive rounding, weights and padding."""
