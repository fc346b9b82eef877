"""Trains through the phases with nothing but `import deepspeed`. `make fork-test` runs it."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Unused, and slow to compile on a CPU.
assert deepspeed.__version__.endswith("+dsdecouple"), deepspeed.__version__

torch.manual_seed(0)
model, plain = torch.nn.Linear(5, 3), torch.nn.Linear(5, 3)
plain.load_state_dict(model.state_dict())
optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2},
        "zero_allow_untested_optimizer": True,
    },
)

for rows in torch.randn(3, engine.world_size, 4, 5):
    engine.backward(engine(rows[engine.global_rank].to(engine.device)).square().mean())
    assert engine.accumulation_boundary()
    engine.clip_grad_norm_(0.1)
    assert engine.optimizer_step()
    engine.zero_grad()

    plain(rows).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()

torch.testing.assert_close(model.weight.cpu(), plain.weight)
print(f"Rank {engine.global_rank} of DeepSpeed {deepspeed.__version__} has PyTorch's weights")
torch.distributed.destroy_process_group()
