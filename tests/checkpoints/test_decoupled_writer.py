"""DeepSpeed's decoupled writer. It starts a process, which a rank of the pools may not."""

import sys
from pathlib import Path

from tests.activation.processes import CHECKOUT, STARTUP, run
from tests.harness.ranks import free_port


def test_it_is_waited_for_unless_the_tag_is_new(tmp_path):
    one_rank = dict.fromkeys(["RANK", "LOCAL_RANK", "CROSS_RANK"], "0")
    one_rank |= dict.fromkeys(["WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"], "1")
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run(sys.executable, __file__, tmp_path, PYTHONPATH=f"{CHECKOUT}:{STARTUP}", **one_rank, **address)


def save_twice(folder):
    import deepspeed

    from dsdecouple.backend import lifetime
    from tests.harness.parity import assert_identical, make_engine, weights_of
    from tests.optimizers import twins

    lifetime.prepare_cpu()
    deepspeed.init_distributed("gloo")
    writer = {"type": "python", "decoupled": True, "data_parallel": "replica"}
    engine, resumed = make_engine("z0", checkpoint={"writer": writer}), make_engine("z0", seed=1)
    try:
        twins.run(engine, [0])
        engine.save_checkpoint(folder, "last")
        assert not (folder / "latest").exists()
        twins.run(engine, [1])
        assert (folder / "latest").exists()
        engine.save_checkpoint(folder, "last")
        resumed.load_checkpoint(folder)
        assert_identical(weights_of(resumed), weights_of(engine))
    finally:
        engine.destroy()  # Or the writer's process keeps this one alive.


if __name__ == "__main__":
    save_twice(Path(sys.argv[1]))
