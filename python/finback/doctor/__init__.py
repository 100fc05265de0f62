"""`finback doctor`: checks a launch on this machine, and prints a report. See docs/doctor.md."""
