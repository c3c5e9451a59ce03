"""What every other package builds on: records, processes, telemetry, units and errors."""
