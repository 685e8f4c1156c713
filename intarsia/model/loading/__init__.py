"""From a folder or the hub to weights on the device."""
