"""The machine around a command: devices, processes, files and the console."""
