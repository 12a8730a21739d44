"""The planner: memory and time predicted from shapes alone, and the settings that follow."""
