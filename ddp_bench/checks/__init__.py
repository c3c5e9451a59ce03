"""The two checks for CI: `compare` asks whether loading got slower, and `audit` whether every rank
gets the data that it should."""
