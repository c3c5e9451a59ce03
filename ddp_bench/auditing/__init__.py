"""The audit. Each rank gathers `evidence` (`collect` and the `read_*` modules, which need torch),
and one judge weighs all ranks' together (`judge` and the `judge_*` modules, which do not)."""
