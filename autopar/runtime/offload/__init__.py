"""The stores that hold model state off the device."""
