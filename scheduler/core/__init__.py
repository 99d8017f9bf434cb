"""Makes every scheduling decision, and nothing else.

An event and the time go in, and typed effects come out. The core does no IO, reads no clock and draws no random
numbers, so a test can replay it exactly. Only the engine imports it.
"""
