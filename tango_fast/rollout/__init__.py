"""What runs when, and what holds the device."""
