"""The interface to a device, and a folder for each kind of device."""
