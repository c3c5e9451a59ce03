import shlex

import pytest

from ddp_bench.base.records.secrets import masked


@pytest.mark.parametrize(
    "line",
    [
        "train.py --token {} --epochs 3",
        "train.py --hf-token={} --WANDB_API_KEY {} -password {}",
        "env HF_TOKEN={} python train.py +wandb.key={} --set=db.password={}",
        "train.py --data https://me:{}@host/shard.tar",
        "bash -c 'HF_TOKEN={} python train.py --api-key {} --fast'",
    ],
)
def test_secrets_are_masked_and_all_else_stays(line):
    assert masked(shlex.split(line.replace("{}", "s3cret"))) == shlex.split(
        line.replace("{}", "***")
    )


def test_flags_that_only_sound_alike_are_kept():
    words = shlex.split("train.py --tokenizer bert --max-tokens 512 --keys=a --add-token --fast")
    assert masked(words) == words
