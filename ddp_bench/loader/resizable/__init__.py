"""An iterator for a DataLoader whose number of workers can change in the middle of an epoch.

A batch takes this path:

1. `iterator` draws its indices from the sampler (`indices`), and adds a task to the `maker`.
2. The maker has the `pool` choose a `worker`, and sends it the task.
3. That process (`worker_loop`) seeds the batch (`seeds`), makes it, and sends it (`handoff`).
4. The worker's receiving thread in the training process puts the answer into the task.
5. The iterator returns the batches in the order of their tasks.

A tuner steers all this through `control`. Workers that join later come from a `template`.
`allocator` and `buffers` save work in any worker, also in torch's own.
"""
