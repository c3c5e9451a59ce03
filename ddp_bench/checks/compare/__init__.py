"""`compare` and the pytest fixture: measuring two versions, and the statistics of the verdict."""
