"""The help for each flag that several commands share.

Values stay text here, and base/records/options.py parses them, as it does a config file's. Take
care with a new name: torchrun rejects a flag that abbreviates one of its own, such as --max, --log
or --run.
"""

from typing import Annotated, Any

import typer


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


Many = list[str] | None
One = str | None

Dataset = Annotated[
    Many,
    _flag(
        "X",
        "synthetic, imagenet-style, an image folder, file.py:factory or module:factory. "
        "Repeatable. Default: both built-in datasets.",
    ),
]
BatchSize = Annotated[Many, _flag("N", "Samples in each rank's batch.")]
GlobalBatchSize = Annotated[One, _flag("N", "Hold the total batch fixed across GPU counts.")]
NumWorkers = Annotated[Many, _flag("LIST", "Workers for each rank, such as 0,2,4 or 0-4.")]
PrefetchFactor = Annotated[Many, _flag("LIST", "Batches that each worker loads ahead.")]
PersistentWorkers = Annotated[Many, _flag("BOOLS", "Keep workers between epochs: true,false.")]
PinMemory = Annotated[
    Many, _flag("BOOLS", "Put batches in pinned memory: true,false. Needs a GPU.")
]
Gpus = Annotated[Many, _flag("LIST", "Numbers of ranks, one for each GPU, such as 1,2,4.")]

Model = Annotated[
    One, _flag("NAME", "The torchvision model to train, or none to read with no step.")
]
Step = Annotated[One, _flag("FILE.py:NAME", "Your own step: NAME(device) returns step(batch).")]
StepTime = Annotated[One, _flag("TIME", "Emulate a step of this length, such as 25ms.")]
StepCpu = Annotated[
    One, _flag("TIME", "How much of an emulated step the host spends working. Default: 0.")
]
Emulate = Annotated[One, _flag("CARD", "Emulate ResNet-50 on a v100, a100 or h100.")]

Precision = Annotated[Many, _flag("LIST", "Compare kinds of mixed precision: off,fp16,bf16.")]
Accumulation = Annotated[Many, _flag("LIST", "Compare numbers of batches for each optimizer step.")]
CommHook = Annotated[
    Many, _flag("LIST", "Compare DDP communication hooks: none, fp16, bf16 or file.py:hook.")
]
FindUnused = Annotated[Many, _flag("BOOLS", "Compare DDP's find_unused_parameters: true,false.")]
Barrier = Annotated[
    Many, _flag("BOOLS", "Compare with and without a barrier at every step: true,false.")
]
Parallel = Annotated[Many, _flag("LIST", "Compare ddp with dp, which is DataParallel.")]
Sampler = Annotated[
    Many, _flag("LIST", "Compare samplers: distributed, weighted, blocks, buckets or exact.")
]
Pipeline = Annotated[
    Many, _flag("LIST", "Image pipelines to compare: pillow, uint8, tensor, resized, spdl.")
]
Env = Annotated[
    Many, _flag("VARS", 'Compare environment variables, as "A=1 B=2" or default. Repeatable.')
]
LearningRate = Annotated[
    One, _flag("RATE", "The model's learning rate at a global batch size of 256. Default: 0.1.")
]

Budget = Annotated[One, _flag("TIME", "A limit for the whole command, such as 90 or 2m.")]
Timeout = Annotated[One, _flag("TIME", "End a trial that makes no progress. Default: 120 s.")]
PageCache = Annotated[
    One, _flag("warm|cold", "cold drops the dataset's files from the page cache before each run.")
]
AllowBusyGpus = Annotated[
    bool, typer.Option("--allow-busy-gpus", help="Measure on GPUs that another job is using.")
]

Config = Annotated[One, _flag("FILE", "TOML with the flags' names as keys. Flags win over it.")]
Out = Annotated[One, _flag("DIR", "Where runs are stored. Default: results.")]
Resume = Annotated[One, _flag("RUN", "Finish an interrupted run.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
