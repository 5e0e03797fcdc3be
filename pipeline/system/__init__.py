"""The machine: devices, installed packages, child processes and distributed runs."""
