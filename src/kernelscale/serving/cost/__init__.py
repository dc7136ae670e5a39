"""The time of one step: its kernel calls, the tables that time them, and their sum, `StepCost`."""
