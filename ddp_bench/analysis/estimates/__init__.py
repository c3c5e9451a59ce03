"""Turns the times of single batches into an epoch's rate and a profile of a batch's costs."""
