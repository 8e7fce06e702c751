"""Each kind of checkpoint, through vLLM's own loaders."""

import checkpoints
import pytest
from checkpoints import tiny
from engines import assert_generates_like, model_of, start
from writers import WIDE, WIDE_EXPERTS, WRITERS, written


def weights_bytes(model):
    """Of the parameters, and of whatever else ffnkit's methods hold."""
    tensors = list(model.parameters())
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        for weight in getattr(method, "packed", [getattr(method, "weight", None)]):
            tensors += [part for part in weight.value.parts if part is not None] if weight else []
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def assert_one_copy(model):
    assert weights_bytes(model) < 1.05 * sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("kind", WRITERS)
def test_dense(kind, tmp_path):
    reference = written(kind, tiny(**WIDE, attention_bias=True, mlp_bias=True), tmp_path)
    engine, line = start(tmp_path)
    assert f"1 × MLP{WRITERS[kind][1]}" in line and line.endswith("Left to vLLM: nothing.")
    assert_generates_like(engine, reference)
    assert_one_copy(model_of(engine))


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "int8 rows"])  # vLLM builds those only for Marlin
def test_experts(kind, tmp_path):
    reference = written(kind, tiny("qwen3_moe", **WIDE_EXPERTS), tmp_path)
    engine, line = start(tmp_path)
    assert f"1 × layer of experts{WRITERS[kind][1]}" in line and line.endswith("Left to vLLM: nothing.")
    assert_generates_like(engine, reference)
    assert_one_copy(model_of(engine))


def test_gpt_oss(tmp_path):
    reference = checkpoints.gpt_oss(tmp_path)
    engine, line = start(tmp_path, dtype="bfloat16")
    assert "1 × layer of experts in mxfp4" in line and line.endswith("Left to vLLM: nothing.")
    assert_generates_like(engine, reference)


@pytest.mark.parametrize("kind", ["16 bits", "awq", "fp8 tensors", "int4"])
@pytest.mark.parametrize("model", ["llama", "qwen3_moe"])
def test_new_weights_can_be_loaded_into_a_running_engine(kind, model, tmp_path):
    sizes = WIDE if model == "llama" else WIDE_EXPERTS
    written(kind, tiny(model, **sizes), tmp_path / "old")
    reference = written(kind, tiny(model, **sizes), tmp_path / "new")
    engine, _ = start(tmp_path / "old")
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "new")})
    assert_generates_like(engine, reference)


def test_weights_as_they_lie_are_neither_saved_nor_overwritten(tmp_path):
    reference = written("awq", tiny("qwen3", **WIDE), tmp_path)
    engine, _ = start(tmp_path)
    (tmp_path / "saved").mkdir()
    with pytest.raises(RuntimeError, match="qkv_proj was repacked for ffnkit"):
        engine.collective_rpc("save_sharded_state", kwargs={"path": str(tmp_path / "saved")})
    assert not list((tmp_path / "saved").iterdir())

    name = "model.layers.0.mlp.down_proj.qweight"
    weights = {"weights_iterator": [(name, model_of(engine).get_parameter(name).data * 0)]}
    with pytest.raises(RuntimeError, match="must come in the checkpoint's format"):
        engine.collective_rpc("reload_weights", kwargs=weights | {"is_checkpoint_format": False})
    assert_generates_like(engine, reference)


def test_dummy_weights_give_way_to_real_ones(tmp_path):
    reference = written("awq", tiny("qwen3", **WIDE), tmp_path)
    engine, _ = start(tmp_path, load_format="dummy")
    weights = list(checkpoints.read_tensors(tmp_path).items())
    engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    assert_generates_like(engine, reference)
