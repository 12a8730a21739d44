"""The rule-based grader, which decides whether a response's answer matches the reference answer."""
