"""The public functions in fresh processes. Importing DeepSpeed takes seconds, so each test checks much."""

from tests.activation.processes import run_python


def test_the_import_is_light_and_the_switches_work_without_deepspeed():
    run_python("""
        import dataclasses, importlib.metadata, sys
        import dsdecouple
        from dsdecouple.activation import is_enabled

        status = dsdecouple.status()
        assert not {"torch", "deepspeed", "wrapt"} & set(sys.modules)
        assert (status.enabled, status.opt_ins, status.patches) == (True, (), ())
        assert status.versions["dsdecouple"] == dsdecouple.__version__
        assert status.versions["deepspeed"] == importlib.metadata.version("deepspeed")
        assert dataclasses.is_dataclass(status) and status == dsdecouple.status()

        import pytest
        with pytest.raises(dsdecouple.DecoupleError, match="DeepSpeed is not imported"):
            dsdecouple.backward(None)
        with pytest.raises(ValueError, match="'typo'"):
            dsdecouple.enable("isolate", "typo")
        assert not is_enabled("isolate")

        dsdecouple.enable("lightning")
        dsdecouple.enable("isolate")
        assert is_enabled("isolate") and dsdecouple.status().opt_ins == ("isolate", "lightning")
        dsdecouple.disable()
        assert not is_enabled("isolate") and not dsdecouple.status().enabled
        dsdecouple.enable()
        assert dsdecouple.status().opt_ins == ("isolate", "phases", "accelerate", "lightning")
    """)


def test_dsdecouple_first():
    run_python("""
        import importlib.util, sys
        import dsdecouple

        assert importlib.util.find_spec("deepspeed") and "deepspeed" not in sys.modules
        from deepspeed.runtime.engine import DeepSpeedEngine

        assert hasattr(DeepSpeedEngine, "optimizer_step")
        assert any(name.endswith("DeepSpeedEngine.step") for name in dsdecouple.status().patches)
        assert dsdecouple.status().opt_ins == ()

        from unittest import mock
        options = {"inputs": ["weight"], "retain_graph": True, "scale_wrt_gas": False}
        with mock.patch("dsdecouple.backprop.backward.backward") as backward:
            assert dsdecouple.backward("loss", **options) is None
        backward.assert_called_once_with("loss", **options)
        with mock.patch("dsdecouple.state.registry.engine_of", {"module": "engine"}.get):
            assert dsdecouple.engine_of("module") == "engine"
    """)


def test_one_of_our_modules_first():
    run_python("""
        import dsdecouple.engine.patches
        import deepspeed

        assert hasattr(deepspeed.DeepSpeedEngine, "optimizer_step")
    """)


def test_deepspeed_first():
    run_python("""
        import os
        import pytest
        from deepspeed import DeepSpeedEngine

        def attributes():
            return {name: id(value) for name, value in vars(DeepSpeedEngine).items()}

        stock = attributes()

        os.environ["DSDECOUPLE"] = "typo"
        for _ in range(2):
            with pytest.raises(RuntimeError, match="'typo' is not valid"):
                import dsdecouple
        assert attributes() == stock

        os.environ["DSDECOUPLE"] = "isolate"
        import dsdecouple
        status = dsdecouple.status()
        assert hasattr(DeepSpeedEngine, "optimizer_step") and attributes()["step"] != stock["step"]
        assert status.opt_ins == ("isolate",)

        dsdecouple.disable()
        assert attributes() == stock and dsdecouple.status().patches == ()
        with pytest.raises(dsdecouple.DecoupleError, match=r"engine_of.*disabled.*enable"):
            dsdecouple.engine_of(None)

        dsdecouple.enable("isolate")
        assert hasattr(DeepSpeedEngine, "optimizer_step") and dsdecouple.status() == status
    """)


def test_kill_switch():
    code = """
        import dsdecouple, deepspeed, pytest

        for refused in (dsdecouple.enable, lambda: dsdecouple.backward(None)):
            with pytest.raises(dsdecouple.DecoupleError, match="kill switch.*DSDECOUPLE"):
                refused()
        assert not hasattr(deepspeed.DeepSpeedEngine, "optimizer_step")
        dsdecouple.disable()
        assert not dsdecouple.status().enabled and dsdecouple.status().patches == ()
    """
    run_python(code, DSDECOUPLE=" Off ")


def test_a_bad_flag_is_silent_until_deepspeed_is_imported():
    code = """
        import importlib.util
        import dsdecouple, pytest

        assert importlib.util.find_spec("deepspeed")
        for statement in ("import deepspeed", "from deepspeed.runtime import engine", "dsdecouple.enable()"):
            with pytest.raises(dsdecouple.DecoupleError, match="'typo' is not valid.*isolate, phases"):
                exec(statement)
    """
    result = run_python(code, DSDECOUPLE="typo")
    assert result.stdout + result.stderr == ""
