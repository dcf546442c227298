"""All that only the stored data of 0.4.0 and 0.5.0 needs. It is brought up to date in memory, as it is read."""
