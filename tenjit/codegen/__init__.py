"""Fused `tj` to machine code. What is here serves every target; schedules are in `cpu`."""
