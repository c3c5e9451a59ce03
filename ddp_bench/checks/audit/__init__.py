"""The audit, which checks that each rank and worker gets the data that it should.

Each rank gathers `evidence` about its loader, with `collect` and the `read_*` modules, which need
torch. Then `judge` and the `judge_*` modules, which do not, turn all ranks' evidence into findings.

A map-style dataset is judged by its indices. A stream has none, so its samples must be recognised
by their content. Some words recur there. A *field* is one tensor or value of a sample, and is kept
as a 64-bit digest. A *natural* read is the stream as the job would read it. A *frozen* read resets
all random generators before each sample, so that a random augmentation gives the same result every
time. A *glimpse* is a short read of an epoch's start.
"""
