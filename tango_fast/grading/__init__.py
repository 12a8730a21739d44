"""The rule check: is a solution's answer the gold answer?"""
