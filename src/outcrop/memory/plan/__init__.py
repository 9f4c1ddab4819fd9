"""From a layout, hardware and options to a memory plan."""
