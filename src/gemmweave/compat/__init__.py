"""The interfaces of other libraries, as thin layers over the public API."""
