"""The process and its machine: settings, the home folder, keys, logs, signals, and what GPU
providers tell a container."""
