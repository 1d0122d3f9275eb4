"""What the tests stage their faults with."""
