"""The store: imported campaigns as memory-mapped columns on disk. Each module imports only those below it.

campaigns.py    opens, lists, saves, replaces and deletes campaigns atomically
home.py         the store's location, and the writer lock
entry.py        one campaign's directory
manifest.py     its `entry.json`
arrays.py       one `.npy` file
"""
