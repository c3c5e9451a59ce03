"""A run as the document that `--json` prints."""

import json

from ddp_bench.base.records.run import Run


def render_json(run: Run) -> str:
    # pydantic turns NaN into null; json then keeps to ASCII, which any terminal or pipe carries.
    return json.dumps(json.loads(run.model_dump_json()), indent=2)
