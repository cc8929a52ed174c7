"""The suite needs torch, NumPy, pytest and setuptools. A test that also needs one of these is skipped without it."""

OPTIONAL_MODULES = (
    "PIL", "ase", "expecttest", "faiss", "hypothesis", "matplotlib", "onnx", "onnxruntime", "onnxscript", "scipy",
    "sklearn", "tqdm", "vesin",
)  # fmt: skip
