"""Several models behind one port. Each that is loaded is an ordinary `Service`."""
