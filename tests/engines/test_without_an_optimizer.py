"""What the layer refuses on an engine that trains, on a ZeRO-3 engine that only runs a forward."""

import pytest
import torch

import dsdecouple
from tests.harness import models
from tests.harness.parity import assert_close, loss_on, make_engine, make_reference, stock
from tests.phases.test_errors import MARKS, assert_phases_refuse

pytestmark = pytest.mark.ranks(2)

# NVMe and quantization need compiled code, so a real engine is marked before the layer sees it.
OF_WEIGHTS = [
    ("NVMe offload", lambda engine: setattr(engine.zero_offload_param(), "device", "nvme")),
    (
        "NVMe offload",
        lambda engine: setattr(engine.module.last.weight, "nvme_swapper", object()),
    ),
    ("quantiz", lambda engine: setattr(engine._config.zero_config, "zero_quantized_weights", True)),
    *(
        (feature, MARKS[feature])
        for feature in ("tensor parallelism other than AutoTP", "zero_quantized_nontrainable_weights")
    ),
]
OF_UPDATES = [
    *(MARKS[feature] for feature in ("NVMe offload", "SuperOffload", "Reflow", "ZenFlow")),
    lambda engine: setattr(engine._config.zero_config, "zero_quantized_gradients", True),
]


def marked(mark):
    with stock():
        engine = make_engine("z3-offload-params", optimizer=None)
        mark(engine)
    return engine


@pytest.mark.parametrize("case", range(len(OF_WEIGHTS)))
def test_a_feature_of_the_weights_is_refused_by_name_and_a_gradient_passes_through(case):
    feature, mark = OF_WEIGHTS[case]
    teacher = marked(mark).requires_grad_(False)
    with pytest.raises(dsdecouple.UnsupportedError, match=feature), teacher.keep_gathered():
        pass
    assert_phases_refuse(teacher, feature)

    def gradient(student, teacher):
        student.backward(loss_on(student, 0, lambda x: teacher(student(x))), inputs=student)
        return student.get_grad(student.module.last.weight)

    def model():
        return models.Net(outputs=5)

    expected = gradient(make_reference("z2", model), make_reference("z3", optimizer=None))
    assert_close(gradient(make_engine("z2", model), teacher), expected, 1e-5)


@pytest.mark.parametrize("case", range(len(OF_UPDATES)))
def test_a_feature_of_the_update_is_no_obstacle(case):
    engine = marked(OF_UPDATES[case])
    with engine.keep_gathered():
        assert torch.equal(engine.module.last.weight.cpu(), models.seeded(models.Net).last.weight)


def test_a_persistent_parameter_may_be_swapped_out():
    with stock():
        engine = make_engine("z3-persistent", optimizer=None)
        partition = engine.module.middle.weight.ds_tensor
        values = partition.data
        partition.final_location, partition.data = "nvme", values.new_zeros(())  # As DeepSpeed leaves it.
    partition.final_location, partition.data = None, values
    assert_close(loss_on(engine, 0), loss_on(engine, 0, models.seeded(models.Net).to(engine.device)), 1e-5)
