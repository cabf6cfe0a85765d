"""Where ONNX Runtime finds millstone's execution provider, and what that is called."""

from pathlib import Path

__all__ = ["get_ep_name", "get_ep_names", "get_library_path"]


def get_library_path() -> str:
    """For `onnxruntime.register_execution_provider_library`."""
    return str(next(Path(__file__).resolve().parent.glob("*millstone_ort.*")))


def get_ep_name() -> str:
    """The `ep_name` of its device."""
    return "MillstoneExecutionProvider"


def get_ep_names() -> list[str]:
    """Those of all the library's providers."""
    return [get_ep_name()]
