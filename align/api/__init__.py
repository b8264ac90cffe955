"""The functions that `align` exports, and that the commands of the same names call."""
