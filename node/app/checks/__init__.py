"""Checks of a set-up, shared by `node doctor` and `node run`.

Each returns `findings`: about the `machine`, the hotkey's `standing`, or whether peers can `reach`
our port. `startup` picks those that a node makes as it starts.
"""
