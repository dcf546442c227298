"""All that only the stored data of 0.4.0 and 0.5.0 needs. It is brought up to date in memory, as it is read.

`records` has what those releases wrote, and `inputs` how they read a user's files. `prompts` has what they asked.
"""
