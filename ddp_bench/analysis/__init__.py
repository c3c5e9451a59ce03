"""Turns measurements into rates, predictions, a choice of settings and a diagnosis.

It is arithmetic only: nothing here starts a process or touches a DataLoader.
"""
