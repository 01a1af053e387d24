"""The machines that a run uses: devices, hosts, signals and process-wide settings."""
