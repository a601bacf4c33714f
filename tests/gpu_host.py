"""The files from which mlassay learns which AMD GPUs a host has."""

from mlassay.machine import gpus


def write_kfd_nodes(folder, monkeypatch, targets):
    """KFD's view of a CPU and of one die for each target. Die N has the UUID 0xA0 + N."""
    for variable in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{variable}_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("GPU_DEVICE_ORDINAL", raising=False)
    monkeypatch.setattr(gpus, "KFD_NODES", folder / "nodes")
    monkeypatch.setattr(gpus, "RENDER_NODES", folder)
    (folder / "nodes/0").mkdir(parents=True)
    (folder / "nodes/0/properties").write_text("simd_count 0\n")
    for die, target in enumerate(targets):
        (node := folder / f"nodes/{2 + die}").mkdir()
        (node / "properties").write_text(
            f"simd_count 416\ngfx_target_version {target}\n"
            f"drm_render_minor {128 + die}\nunique_id {0xA0 + die}\n"
        )
        (folder / f"renderD{128 + die}").touch()
