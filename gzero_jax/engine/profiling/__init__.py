"""Where the time goes: traces, compilation time, and the peak rates of the devices."""
