"""The front doors. They translate a protocol to calls on `sessions`, and decide nothing themselves."""
