"""Schedules for NVIDIA GPUs, and the host program that launches them through the driver."""
