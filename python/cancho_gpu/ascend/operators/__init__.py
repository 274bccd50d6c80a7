"""The entries of the table, a family in each module. Importing this package makes them all.

A module's docstring is its family's heading and notes in the docs.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
