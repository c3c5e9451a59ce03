# Fails a pull request that certainly makes data loading more than 5% slower.
# Copy it to .github/workflows/, and name your own function that returns the training DataLoader.
name: data loading
on: pull_request

jobs:
  compare:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # so that the base commit is there
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt # which lists ddp-bench
      - shell: bash # this sets pipefail, without which tee would hide a failure
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: >
          ddp-bench compare data.py:train_loader --base-ref "$BASE" --format markdown
          | tee -a "$GITHUB_STEP_SUMMARY"
