"""The bot, which takes leases from a server and runs their actions.

`bot.py` puts the parts together, and `runner.py` takes one lease through them. Imports run one way: the files at this
level use the folders, and every folder may use `system/`.
"""
