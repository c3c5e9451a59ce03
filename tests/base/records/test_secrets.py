import shlex

import pytest

from ddp_bench.base.records.run import Notice
from ddp_bench.base.records.secrets import masked, masked_text


@pytest.mark.parametrize(
    "line",
    [
        "train.py --token <> --epochs 3",
        "train.py --hf-token=<> --WANDB_API_KEY <> -password <>",
        "env HF_TOKEN=<> python train.py +wandb.key=<> --set=db.password=<>",
        "train.py --data https://<>@host/shard.tar",
        "bash -c 'HF_TOKEN=<> python train.py --api-key <> --fast'",
        "train.py \"--data=pipe:curl -H 'X-Amz-Security: <>' https://host/0.tar\"",
        "curl -H 'Authorization: <>' https://host/0.tar",
        "train.py '+logger={name:a,wandb:{api_key:<>,project:b}}'",
    ],
)
def test_secrets_are_masked_and_all_else_stays(line):
    assert masked(shlex.split(line.replace("<>", "s3cret"))) == shlex.split(
        line.replace("<>", "***")
    )


@pytest.mark.parametrize(
    "text",
    [
        "https://me:s3cret@host/a",
        "postgresql://me:p@s/s3cret@host/db",
        "https://host/val.tar?sv=2024&sig=s3cret",
        "Max retries exceeded with url: /val.tar?X-Amz-Signature=s3cret (Caused by a timeout)",
        "pipe:curl -u me:s3cret https://host/1.tar",
        '{"client_kwargs": {"aws_secret_access_key": "a s3cret"}}',
        r'"{\"secret\": \"a s3cret\"}"',
        "{'credentials': {'user': 'me', 'value': 's3cret'}}",
        "{'Authorization': 'Bearer s3cret'}",
        "sent Authorization: Basic s3cret to the host",
    ],
)
def test_a_secret_is_known_by_where_it_stands(text):
    assert "s3cret" not in masked_text(text) + masked([text])[0]


def test_an_error_does_not_repeat_a_secret_of_the_command_or_the_environment(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    masked(["train.py", "--token", "from-the-command"])
    notice = Notice(kind="error", message="from-the-command and from-the-environment were refused")
    assert notice.model_dump()["message"] == "*** and *** were refused"


def test_what_only_sounds_alike_is_kept():
    line = "python -u train.py --tokenizer bert --max-tokens 512 --keys=a --add-token --config a:b"
    assert masked(shlex.split(line)) == shlex.split(line)
    error = "KeyError: 'label' in https://host/data.tar, at data.py:41"
    assert masked_text(error) == error
