"""Process-global state: JAX settings, devices and hosts."""
