"""Every call that only one system or one maker's GPUs have: `linux`, and `gpu` with its `drivers`.

Each function here has an answer on every machine. The rest of the source keeps to POSIX and
`torch.accelerator`, so a port begins and ends in this package.
"""
