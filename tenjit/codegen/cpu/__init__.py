"""Schedules for CPUs: one file for each kind of kernel."""
