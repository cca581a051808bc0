"""Search strategies, one per module. `base.py` defines their interface, and how to add one."""
