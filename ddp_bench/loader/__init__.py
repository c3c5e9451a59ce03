"""Everything that is done to a DataLoader: inspecting, checking, instrumenting and resizing it."""
